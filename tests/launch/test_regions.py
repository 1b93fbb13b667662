"""Data in another region than the slice is refused before anything is created."""

import re
import shlex

import pytest

from tests.launch.cloud import ZONE, ZONES, ApiError
from tests.runs import tiny, tiny_flags
from vit_jax import cli
from vit_jax.errors import UserError
from vit_jax.launch import lifecycle, preflight, record, regions
from vit_jax.launch.gcloud import Gcloud
from vit_jax.launch.request import Job

BUCKETS = {
    "near": {"location": "US-EAST5"},
    "far": {"location": "EUROPE-WEST4"},
    "us": {"location": "US"},
    "dual": {"location": "US", "customPlacementConfig": {"dataLocations": ["US-EAST1", "US-EAST5"]}},
    "named-dual": {"location": "EUR4"},
    "zonal": {"location": "US-EAST5", "customPlacementConfig": {"dataLocations": ["US-EAST5-B"]}},
    "private": ApiError(403, "PERMISSION_DENIED", "You do not have storage.buckets.get access."),
    "missing": ApiError(404, "NOT_FOUND", "The specified bucket does not exist."),
}
START = ["launch", *tiny_flags(batch_size=64), "--workdir=gs://far/demo", "--tpu=v6e-8", f"--zone={ZONE}"]


@pytest.fixture(autouse=True)
def buckets(lab, cloud, gcloud):
    cloud.buckets, cloud.hosts = BUCKETS, 1
    lab.trainer("")


@pytest.mark.parametrize("zone, near", [(ZONE, {"near", "dual", "zonal"}), (ZONES[2], {"far", "named-dual"})])
def test_which_buckets_are_in_a_zones_region(lab, zone, near):
    def is_accepted(name):
        try:
            regions.check_regions(lab.request(zone=zone).machines, [f"gs://{name}"], Gcloud())
        except UserError:
            return False
        return True

    assert set(filter(is_accepted, BUCKETS)) == near


@pytest.mark.parametrize(
    "overrides, expected",
    [
        ({"data.source": "gs://a/photos", "data.exclude": "gs://b/list", "init_from": "gs://c/run"}, "a"),
        ({"data.source": "gs://a/t.csv", "data.image_dir": "gs://b/images"}, "a b"),
        ({"data.source": "tfds:dtd", "data.data_dir": "gs://a"}, "a"),
        ({"data.source": "tfds:dtd"}, "env"),
        ({"data.data_dir": "gs://a", "evaluators.fewshot_source": "gs://b/unused"}, ""),
        ({"evaluators.fewshot": (1,), "evaluators.fewshot_source": "gs://a/few"}, "a"),
        ({"evaluators.fewshot": (1,), "evaluators.fewshot_source": "tfds:dtd"}, "env"),
    ],
)
def test_the_buckets_that_a_run_reads_data_from(overrides, expected):
    job = Job("quickstart", "gs://workdir/run", env={"TFDS_DATA_DIR": "gs://env/tfds"})
    found = preflight.data_buckets(job, [tiny(), tiny(overrides)])
    assert found == [f"gs://{name}" for name in expected.split()]


@pytest.mark.parametrize(
    "bucket, zones, cure",
    [
        ("us", [ZONE], "--allow_other_region"),
        ("private", [ZONE], "--allow_other_region"),
        ("far", ZONES, f"--zone={ZONES[2]}"),
    ],
)
def test_nothing_is_created_and_the_printed_cure_works(lab, cloud, capsys, bucket, zones, cure):
    launch = [*START, f"--config.data.source=gs://{bucket}/photos", f"--zone={','.join(zones)}"]
    assert cli.main(launch) == 2
    assert (
        re.search(r"(?:with|add) (--[\w=-]+)", capsys.readouterr().err.rpartition("vit-jax: ")[2])[1] == cure
    )
    assert (cloud.tried, record.names()) == ([], [])
    assert cli.main([*launch, cure, "--poll_seconds=0.02"]) == 0
    assert cloud.tried == zones[-1:]


def test_the_dry_run_prints_the_look_at_every_trials_bucket(gcloud, capsys, tmp_path):
    (tmp_path / "sweep.py").write_text(
        "def get_config():\n"
        "    trials = [{'data.source': f'gs://{name}/photos'} for name in ('near', 'far')]\n"
        "    return {'sweep': {'base': 'quickstart', 'trials': trials}}\n"
    )
    launch = [*START, f"--config={tmp_path}/sweep.py"]
    assert cli.main([*launch, "--dry-run"]) == 0
    printed = [line for line in capsys.readouterr().out.splitlines() if "buckets describe" in line]
    assert len(printed) == 2 and not gcloud.commands
    assert cli.main([*launch, "--project=p"]) == 2
    assert "gs://far is in EUROPE-WEST4" in capsys.readouterr().err
    assert [shlex.join(["gcloud", *command]) for command in gcloud.commands] == printed


def test_a_live_launch_is_picked_up_wherever_its_data_is(lab, cloud):
    lab.trainer('until [ -e "$FAKE_CLOUD/go" ]; do sleep 0.05; done')
    lab.go_home(lab.launch(), workers=1)
    (cloud.root / "go").touch()
    lifecycle.start(lab.request(), lab.bundle(lab.request()), Gcloud(), buckets=["gs://far"])
    assert (len(lab.starts()), lab.progress().outcome) == (1, "finished")
