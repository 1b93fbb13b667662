"""The convolutional stem against PyTorch's layers, and features that are averaged with the mirror image's."""

import jax
import numpy as np
import pytest

from tests import learners
from tests.models.test_transformers import build
from tests.trees import assert_close
from vit_jax.analysis import embeddings
from vit_jax.data.specs import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models import Execution, conv_stem
from vit_jax.models.attention import MAPS
from vit_jax.weights import Weights

IMAGES = np.random.default_rng(0).standard_normal((4, 19, 26, 3), np.float32)
KEYS = {"model.conv_stem": (4, 6), "model.patch_size": 1, "optimizer.name": "muon"}


@pytest.mark.parametrize("train", [True, False])
def test_it_matches_torch(train):
    torch = pytest.importorskip("torch")
    model, variables = build(images=IMAGES, conv_stem=(4, 6), patch_size=2)
    params, statistics = variables["params"]["stem"], variables["batch_stats"]["stem"]
    x, functional = torch.tensor(IMAGES).permute(0, 3, 1, 2), torch.nn.functional
    for index in range(2):
        kernel, norm = (
            np.array(params[f"conv_{index}"]["kernel"]),
            params[f"norm_{index}"] | statistics[f"norm_{index}"],
        )
        if index == 0:
            kernel = (conv_stem.whitening(3) @ kernel.reshape(27, 4)).reshape(kernel.shape)
        x = functional.max_pool2d(
            functional.conv2d(x, torch.tensor(kernel).permute(3, 2, 0, 1), padding=1), 2
        )
        x = functional.batch_norm(
            x, *(torch.tensor(np.array(norm[k])) for k in ("mean", "var", "scale", "bias")), train
        ).relu()
    own = {"params": params, "batch_stats": statistics}
    ours, _ = conv_stem.ConvStem((4, 6), Execution()).apply(own, IMAGES, train, mutable=["batch_stats"])
    assert_close(ours, x.permute(0, 2, 3, 1).numpy(), 5e-5)
    assert jax.eval_shape(lambda: model.apply(variables, IMAGES, grid=True)).grid.shape[1:3] == (2, 3)
    assert (model.spec.grid((19, 26)), model.spec.unseen_edge((19, 26))) == ((2, 3), (3, 2))


def test_whitening_evens_out_a_photos_windows():
    from sklearn.datasets import load_sample_image

    photo = load_sample_image("china.jpg")[::8, ::8].astype(float)
    windows = np.lib.stride_tricks.sliding_window_view(photo, (3, 3, 3)).reshape(-1, 27)
    before, after = (np.linalg.eigvalsh(np.cov(x.T)) for x in (windows, windows @ conv_stem.whitening(3)))
    assert before[-1] / before.sum() > 0.8 and after[-1] / after.sum() < 0.25


def test_muon_trains_every_kernel_that_does_not_read_pixels():
    outside_blocks = {k: v for k, v in learners.learner(KEYS).hidden_matrices.items() if "block" not in k}
    assert outside_blocks == {
        "backbone/stem/conv_1/kernel": (36, 6),
        "backbone/patch_embedding/kernel": (6, 16),
    }


def test_eight_devices_match_one():
    eight = learners.learner(KEYS | {"mesh.fsdp": 2, "mesh.tensor": 2}, 8)
    assert_close(
        learners.loss_and_gradients(eight), learners.loss_and_gradients(learners.learner(KEYS)), 1e-4
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.name": "R+Ti/16"}, "A hybrid has a ResNet"),
        ({"objective.name": "mae"}, "would leak the hidden"),
    ],
)
def test_what_cannot_have_it_is_refused(changes, cause):
    with pytest.raises(UserError, match=cause):
        learners.learner({"model.conv_stem": (4,), **changes})


def test_a_stem_too_deep_for_the_image_is_refused():
    with pytest.raises(UserError, match="leaves nothing"):
        build(images=IMAGES, conv_stem=(2,) * 5, patch_size=1)


def test_the_filters_that_are_drawn_are_those_that_read_pixels():
    model, variables = build(images=IMAGES, conv_stem=(2,), patch_size=1, depth=1)
    loaded = Weights(model.spec, {"backbone": variables["params"]}, Preprocessing((19, 26)))
    one, other = (conv_stem.whitening(3) @ variables["params"]["stem"]["conv_0"]["kernel"].reshape(27, 2)).T
    (drawn,), _ = embeddings.filter_components(loaded)
    assert abs(drawn.ravel() @ (one - other)) == pytest.approx(np.linalg.norm(one - other), rel=1e-4)


def test_a_mirror_changes_only_the_pooled_features_outside_training():
    (plain, variables), (mirrored, _) = (build(images=IMAGES, depth=1, mirror=x) for x in (False, True))

    @jax.jit
    def run(images):
        both = [model.apply(variables, images, grid=True, mutable=[MAPS]) for model in (plain, mirrored)]
        return *both, mirrored.apply(variables, images, train=True).pooled

    (own, own_maps), (mean, maps), in_training = run(IMAGES)
    assert_close(mean.pooled, (own.pooled + run(IMAGES[:, :, ::-1])[0][0].pooled) / 2)
    assert_close((mean.grid, maps, in_training), (own.grid, own_maps, own.pooled), 1e-5)
