"""Logs in a bucket, through the real client and a loopback server."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import json, os, sys, threading
from tests import bucket

with bucket.serve(sys.argv[1]) as server:
    os.environ.update(server.env)
    from vit_jax import storage, uploads
    from vit_jax.runtime.journal import Journal, read_rows

    path, found, step = storage.as_path("gs://bucket/run/metrics.jsonl"), {}, 0
    journal, compose = Journal(path, 0), bucket.Handler.compose

    def add(count):
        global step
        journal.add(*({"step": step + n, "loss": 1.0} for n in range(count)))
        step += count

    def record(name):
        server.requests.clear()
        journal.flush()
        writes = [request for request in server.requests if request.method != "GET"]
        reads = [request.target for request in server.requests if request.method == "GET"]
        found[name] = {
            "whole": [row["step"] for row in read_rows(path)] == list(range(step)),
            "sent": [len(writes), sum(request.bytes_sent for request in writes)],
            "reads": reads,
        }

    for name, rows in {"short": 1, "grown": 50_000, "long": 1, "unchanged": 0}.items():
        add(rows)
        record(name)

    faults = {
        "appended_twice": lambda *args: compose(*args) and compose(*args),
        "cannot_compose": lambda *args: (400, {"error": {"code": 400, "message": "Not supported"}}),
    }
    for name, fault in faults.items():
        bucket.Handler.compose = fault
        add(1)
        record(name)

    bucket.Handler.compose, uploads.UPLOAD_SECONDS = compose, 0
    with server.lock:  # The bucket answers nobody, so a row that waited for it would never return.
        add(1)
        add(1)
    journal._copy._latest.result()
    found["in_the_background"] = len(read_rows(path)) >= step - 1
    record("after_a_stall")

    step = 40_000
    journal = Journal(path, step)
    add(2)
    record("resumed")
    print(json.dumps(found | {"objects": list(server.objects)}))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    command = [sys.executable, "-c", PROGRAM, tmp_path_factory.mktemp("home")]
    return json.loads(
        subprocess.check_output(command, env=os.environ, cwd=Path(__file__).parents[2], timeout=120)
    )


def test_adding_a_row_costs_the_same_however_long_the_log(found):
    (few_requests, few_bytes), (requests, sent) = found["short"]["sent"], found["long"]["sent"]
    assert requests == few_requests and sent < few_bytes + 10 < 2000 < found["grown"]["sent"][1]
    assert found["unchanged"]["sent"] == [0, 0]
    # Reads have no exact count: gcsfs races two lookups, and the cancelled one may arrive late or never.
    reads = found["long"]["reads"]
    assert len(reads) < 10 and not any("alt=media" in target for target in reads)


@pytest.mark.parametrize("case", ["long", "appended_twice", "cannot_compose", "after_a_stall", "resumed"])
def test_the_bucket_holds_each_row_once(found, case):
    assert found[case]["whole"]


def test_rows_go_up_unasked_and_leave_nothing_behind(found):
    assert found["in_the_background"] and found["objects"] == ["run/metrics.jsonl"]
