"""The real gcloud, against a loopback server, with local folders for workers."""

import json
import re
import shlex
from urllib.parse import quote

import pytest

from tests import bucket
from tests.launch.cloud import PROJECT, REGION, ZONES, ApiError
from tests.launch.test_provisioning import NO_QUOTA, ROUTINE
from tests.launch.test_regions import BUCKETS
from vit_jax.errors import UserError
from vit_jax.launch import dry_run, guard, regions, supervisor
from vit_jax.launch.gcloud import CloudError, Gcloud
from vit_jax.launch.planes import Phase
from vit_jax.launch.record import Record

pytestmark = pytest.mark.slow

PRIVATE = {
    "network": "net",
    "subnetwork": "subnet",
    "service_account": "runner@test-project.iam.gserviceaccount.com",
    "internal_ips": True,
    "create_flags": ["--description=a b"],
}
# The first attempt has a crash, and a survivor that ignores SIGTERM: that takes every kind of command.
TRAINER = """echo "attempt $attempt"
    ((attempt > 1)) && exit
    trap '' TERM; touch "$FAKE_CLOUD/deaf-$WORKER"
    ((WORKER == 0)) && linger
    exit 1"""
# Runs gcloud with a clock that goes 1,000 times too fast.
HASTY = """import os, runpy, sys, time
script = next(word for word in sys.argv if word.endswith("gcloud.py"))
now, sleep, start = time.time, time.sleep, time.time()
time.time, time.sleep = lambda: start + (now() - start) * 1000, lambda seconds: sleep(seconds / 1000)
sys.argv, sys.path[0] = sys.argv[sys.argv.index(script) :], os.path.dirname(script)
runpy.run_path(script, run_name="__main__")
"""


def shape(command):
    """A command without the parts that differ from launch to launch, or from worker to worker."""
    line = re.sub(r"demo-[0-9a-fx]{8}-vm\d+", "INSTANCE", shlex.join(command))
    line = re.sub(r"demo-[0-9a-fx]{8}(-\d)?", "NAME", line)
    return re.sub(r"(--worker=|echo |read_log |run-|setup-)\d+", r"\1N", line)


@pytest.mark.parametrize(
    "machines",
    [{}, {"queued": True, "slices": 2, **PRIVATE}, {"api": "compute", "tpu": "v5p-16", "project": ""}],
    ids=["node", "queued-multislice", "instance-group"],
)
def test_gcloud_accepts_every_command_and_the_dry_run_lists_just_those(
    lab, cloud, real_gcloud, monkeypatch, machines
):
    monkeypatch.setattr(supervisor, "SAVE_SECONDS", 0)
    lab.trainer(TRAINER)
    lab.launch(**machines).result()
    assert not cloud.ours()
    assert "attempt 2" in lab.log()

    record = Record.load("demo")
    listed = dry_run.describe(record.request, lab.bundle(record.request)).splitlines()
    listed = {shape(shlex.split(line)[1:]) for line in listed if line.startswith("gcloud")}
    assert {shape(command) for command in real_gcloud if command[0] != "config"} == listed

    kind = {"compute": "instanceTemplates"}.get(
        machines.get("api"), "queuedResources" if machines.get("queued") else "nodes"
    )
    assert json.dumps(record.boot_script(0).read_text()) in json.dumps(cloud.requests[kind]["body"])

    if machines.get("api") == "compute":
        group = cloud.requests["instanceGroupManagers"]["body"]
        assert (group["targetSize"], group["targetSizePolicy"]["mode"]) == (2, "BULK")
        assert cloud.requests["resourcePolicies"]["body"]["workloadPolicy"]["acceleratorTopology"] == "2x2x2"
        machine = cloud.requests["instanceTemplates"]["body"]["properties"]
        assert (machine["machineType"], machine["scheduling"]["provisioningModel"]) == (
            "ct5p-hightpu-4t",
            "SPOT",
        )
        assert machine["serviceAccounts"][0]["scopes"] == ["https://www.googleapis.com/auth/cloud-platform"]
    elif machines.get("queued"):
        queued = cloud.requests["queuedResources"]["body"]
        node = queued["tpu"]["nodeSpec"][0]["node"]
        assert ("spot" in queued, node["runtimeVersion"], node["description"]) == (
            True,
            "v2-alpha-tpuv6e",
            "a b",
        )
        assert node["networkConfig"] == {"network": "net", "subnetwork": "subnet", "enableExternalIps": False}
    else:
        node = cloud.requests["nodes"]["body"]
        assert (node["acceleratorType"], node["schedulingConfig"]["spot"]) == ("v6e-16", True)


@pytest.mark.parametrize(
    "machines",
    [
        {"spot": False, **PRIVATE},
        {"spot": False, "queued": True},
        {"spot": False, "api": "compute", "tpu": "tpu7x-8", **PRIVATE},
    ],
    ids=["node", "queued", "instance-group"],
)
def test_the_other_flags_and_the_errors_that_we_tell_apart(lab, cloud, real_gcloud, machines):
    plane = Record(lab.request(**machines), "0123abcd", "").plane(Gcloud(), 0)
    cloud.create_errors = [ApiError(409, "ABORTED", "There is no more capacity in the zone")]
    with pytest.raises(CloudError) as failure:
        plane.create()
    assert failure.value.no_capacity
    plane.create()
    plane.create()  # Already exists.
    seen = plane.look()
    assert "Welcome" in plane.gcloud.run(plane.shell_command(seen.workers[0], "true"))
    plane.gcloud.run(plane.copy_command(seen.workers[0], __file__, "copy"))
    assert (cloud.homes()[0] / "copy").exists()
    if machines.get("api") == "compute":
        (interface,) = cloud.requests["instanceTemplates"]["body"]["properties"]["networkInterfaces"]
        assert interface["subnetwork"].endswith(f"{PROJECT}/regions/{REGION}/subnetworks/subnet")
        assert not interface.get("accessConfigs")
    cloud.preempt()
    assert plane.look().phase == Phase.LOST
    plane.delete()
    plane.delete()  # Not found.
    assert not cloud.ours()


def test_the_errors_of_failed_operations_are_told_apart(lab, cloud, real_gcloud):
    plane = Record(lab.request(queued=True), "0123abcd", "").plane(Gcloud(), 0)

    def failure(action):
        with pytest.raises(CloudError) as caught:
            action()
        return caught.value

    for code, message in [*ROUTINE.values(), (14, "Words that we have never seen")]:
        cloud.create_errors = [ApiError(code, "", message)]
        error = failure(plane.create)
        assert error.no_capacity or error.passing, error
    cloud.zone_errors = {ZONES[0]: NO_QUOTA}
    error = failure(plane.create)
    assert error.no_quota and not (error.no_capacity or error.busy), error
    cloud.zone_errors, cloud.stuck = {}, {ZONES[0]: "PROVISIONING"}
    plane.create()
    assert failure(plane.delete).busy
    assert '"state": "PROVISIONING"' in plane.gcloud.run(
        plane.look_commands()[0]
    )  # As the startup script reads it.


@pytest.mark.parametrize("machines", [{}, {"queued": True}, {"api": "compute"}], ids=str)
def test_an_operation_that_gcloud_stops_waiting_for_is_a_passing_fault(
    lab, cloud, real_gcloud, tmp_path, monkeypatch, machines
):
    (tmp_path / "hasty.py").write_text(HASTY)
    monkeypatch.setenv("CLOUDSDK_PYTHON_ARGS", f"-S {tmp_path}/hasty.py")
    plane = Record(lab.request(tpu="v6e-8", **machines), "0123abcd", "").plane(Gcloud(), 0)
    *before, create = plane.create_commands()
    for command in before:
        plane.gcloud.run(command)
    cloud.slow = True
    for command in (create, plane.delete_commands()[0]):
        with pytest.raises(CloudError, match="underway") as failure:
            plane.gcloud.run(command, timeout=60)
        assert failure.value.service_fault


def test_a_group_moves_to_another_region(lab, cloud, real_gcloud, tmp_path, monkeypatch):
    monkeypatch.setenv("VIT_JAX_LAUNCHES", str(tmp_path / "a,b"))  # gcloud splits some flags at commas.
    cloud.stuck = {ZONES[0]: ApiError(0, "QUOTA_EXCEEDED", "Quota 'TPUS' exceeded.")}
    lab.trainer("")
    lab.launch(api="compute", tpu="v6e-8", zone=f"{ZONES[0]},{ZONES[2]}", subnetwork="subnet").result()
    (interface,) = cloud.requests["instanceTemplates"]["body"]["properties"]["networkInterfaces"]
    assert "/europe-west4/" in interface["subnetwork"]
    assert (cloud.tried, cloud.ours()) == ([ZONES[0], ZONES[2]], [])


def test_notes_go_through_a_bucket(lab, cloud, real_gcloud, tmp_path, monkeypatch):
    record = Record(lab.request(job={"workdir": "gs://bucket/a run"}), "0123abcd", "")
    notes = guard.Notes(record, record.plane(Gcloud(), 0))
    upload, describe = bucket.Handler.upload, bucket.Handler.describe

    def gclouds_upload(handler, query, body):
        """gcloud puts a multipart boundary in single quotes."""
        handler.headers.replace_header("Content-Type", handler.headers["Content-Type"].replace("'", '"'))
        return upload(handler, query, body)

    def with_link(handler, name):
        link = f"{handler.server.url}/storage/v1/b/bucket/o/{quote(name, safe='')}?alt=media"
        return describe(handler, name) | {"mediaLink": link}

    monkeypatch.setattr(bucket.Handler, "upload", gclouds_upload)
    monkeypatch.setattr(bucket.Handler, "describe", with_link)
    with bucket.serve(tmp_path) as server:
        monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE", f"{server.url}/storage/v1/")
        assert notes.reports(attempt=1) == []
        for index in range(2):
            (tmp_path / "note").write_text(f"@report {index} run-1 0 {index} 0\n")
            target = f"{notes.folder}/worker-{index}.report"
            Gcloud().run(["storage", "cp", str(tmp_path / "note"), target, "--quiet"])
        assert [report.status for report in notes.reports(attempt=1)] == ["0", "1"]


def test_gcloud_tells_where_a_bucket_is(lab, cloud, real_gcloud):
    cloud.buckets, machines = BUCKETS, lab.request().machines
    regions.check_regions(machines, ["gs://near", "gs://dual"], Gcloud())
    for name, said in {"us": "is in US,", "private": "storage.buckets.get", "missing": "not found"}.items():
        with pytest.raises(UserError, match=said):
            regions.check_regions(machines, [f"gs://{name}"], Gcloud())


def test_gcloud_does_reject_a_wrong_flag(lab, cloud, real_gcloud):
    with pytest.raises(AssertionError, match="unrecognized arguments"):
        lab.launch(create_flags=["--runtime-version=x"]).result()
    assert not cloud.events
