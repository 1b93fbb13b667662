import pytest

from tests.fitting.examples import add_photos, export_backbone


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return export_backbone(tmp_path_factory.mktemp("weights") / "hf")


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setenv("VIT_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("VIT_JAX_FEATURES_GB")
    monkeypatch.chdir(tmp_path)
    add_photos(tmp_path / "photos/train", (30, 12, 5))
    add_photos(tmp_path / "photos/test", (8, 8, 8), seed=1)
    return tmp_path / "photos"
