"""The supervisor, with the real worker.sh and setup.sh, a light gcloud and a scripted trainer."""

import io
import json
import signal

import pytest

from tests.launch.cloud import PROJECT, ApiError, kill_tasks
from vit_jax import cli
from vit_jax.errors import Interrupted, RunFailed, UserError
from vit_jax.launch import lifecycle, record, supervisor, watch
from vit_jax.launch.gcloud import Gcloud
from vit_jax.launch.shard import CREATE_TRIES

pytestmark = pytest.mark.usefixtures("gcloud")

NO_CAPACITY = ApiError(429, "RESOURCE_EXHAUSTED", 'There is no more capacity in the zone "us-east5-a"')
NO_QUOTA = ApiError(429, "RESOURCE_EXHAUSTED", "Quota limit 'TPUV6EPerProjectPerZone' has been exceeded")
OFFLINE = (1, "", "ERROR: gcloud crashed (ConnectionError): Name or service not known")
UNTIL_TOLD = 'until [ -e "$FAKE_CLOUD/go" ]; do sleep 0.05; done'


def attempts(lab):
    return [int(attempt) for _, worker, attempt, _ in lab.starts() if worker == "0"]


def creations(cloud):
    return sum(verb == "create" for verb, _, _ in cloud.events)


@pytest.mark.parametrize(
    "machines, workers",
    [
        ({}, 2),
        ({"queued": True, "slices": 2}, 4),
        ({"api": "compute"}, 4),
        ({"api": "compute", "tpu": "v6e-8"}, 1),
    ],
)
def test_two_preemptions_then_the_end_and_only_our_resources_are_deleted(lab, cloud, machines, workers):
    for name in ("demo", "demo-0", "demo-s0"):
        cloud.add_foreign(name)
    foreign = set(cloud.resources)
    lab.trainer('echo "attempt $attempt"; ((attempt == 3)) || linger')
    run = lab.launch(**machines)
    for attempt in (1, 2):
        lab.until(lambda n=attempt: len(lab.starts()) == n * workers and f"attempt {n}\n" in lab.log())
        cloud.preempt()
    run.result()
    assert len(lab.starts()) == 3 * workers
    assert (lab.progress().preemptions, lab.progress().failures) == (2, 0)
    assert set(cloud.resources) == foreign
    assert [line for line in lab.log().splitlines() if line.startswith("attempt")] == [
        f"attempt {n}" for n in (1, 2, 3)
    ]


def test_a_bug_is_retried_a_few_times_and_then_shown(lab, cloud):
    lab.trainer('((WORKER == 0)) && linger; echo "ZeroDivisionError: a real bug"; exit 1')
    with pytest.raises(RunFailed, match=r"(?s)3 failure.*status 1 on worker 1.*ZeroDivisionError"):
        lab.launch().result()
    assert attempts(lab) == [1, 2, 3]
    assert creations(cloud) == 1
    assert not cloud.ours()


def test_crashes_do_not_add_up_while_the_run_gets_further(lab, cloud):
    cloud.hosts = 1
    lab.trainer('echo $((attempt < 3 ? attempt * 100 : 300)) >"$FAKE_CLOUD/step"; exit 1')
    with pytest.raises(RunFailed):
        lab.launch(policy={"max_failures": 2}).result()
    assert attempts(lab) == [1, 2, 3, 4]


def test_the_users_mistake_is_not_retried(lab, cloud):
    lab.trainer('((WORKER == 0)) && exit 1; echo "error: no such bucket"; exit 2')
    with pytest.raises(UserError, match="no such bucket"):
        lab.launch().result()
    assert attempts(lab) == [1]
    assert not cloud.ours()


def test_a_signal_is_resumed_on_the_same_slice_and_is_no_failure(lab, cloud):
    lab.trainer("((attempt == 2)) || linger")
    run = lab.launch(policy={"max_failures": 1})
    lab.until(lambda: len(lab.starts()) == 2)
    for home in cloud.homes():
        kill_tasks(home, signal.SIGTERM)
    run.result()
    assert (attempts(lab), creations(cloud)) == ([1, 2], 1)


@pytest.mark.parametrize("peer", ["exit 1", "exit 134", "exit 143", "trap '' TERM; linger"])
def test_peers_that_crash_or_hang_for_want_of_an_interrupted_worker_are_no_failure(lab, monkeypatch, peer):
    monkeypatch.setattr(supervisor, "SAVE_SECONDS", 0.1)
    lab.trainer(f"((attempt == 3)) && exit; ((WORKER == 1)) && exit 75; {peer}")
    lab.launch(policy={"max_failures": 1}).result()
    assert (lab.progress().attempt, lab.progress().failures) == (3, 0)
    assert "Worker 1 exited with status 75" in lab.log()


def test_a_75_that_an_earlier_supervisor_asked_for_excuses_no_crash(lab, cloud):
    lab.trainer(f"""if ((WORKER == 0)); then
          trap 'touch "$FAKE_CLOUD/asked"; {UNTIL_TOLD}; exit 75' TERM; touch "$FAKE_CLOUD/set"; linger
        fi
        until [ -e "$FAKE_CLOUD/set" ]; do sleep 0.05; done; exit 1""")
    run = lab.launch(policy={"max_failures": 1})
    lab.until((cloud.root / "asked").exists)
    run.kill()
    (cloud.root / "go").touch()
    with pytest.raises(RunFailed, match="status 1 on worker 1"):
        lifecycle.resume("demo", Gcloud())


def test_an_interruption_does_not_hide_the_users_mistake(lab):
    lab.trainer('((WORKER == 0)) && exit 75; echo "error: no such split"; exit 2')
    with pytest.raises(UserError, match="no such split"):
        lab.launch().result()


def test_interruptions_end_a_launch_only_if_it_gets_no_further(lab, cloud, monkeypatch):
    monkeypatch.setattr(supervisor, "MOST_INTERRUPTIONS", 3)
    cloud.hosts = 1
    lab.trainer(
        "until [[ -e ../tasks/run-$attempt.step ]]; do sleep 0.01; done\n"
        'echo $((attempt < 4 ? attempt : 4)) >"$FAKE_CLOUD/step"; echo "503 from the bucket"; exit 75'
    )
    with pytest.raises(RunFailed, match=r"(?s)3 interruptions without progress.*503 from the bucket"):
        lab.launch().result()
    assert (attempts(lab), cloud.ours()) == ([1, 2, 3, 4, 5, 6, 7], [])
    lab.trainer("((attempt == 9)) || exit 75")
    lifecycle.resume("demo", Gcloud())
    assert attempts(lab)[-1] == 9


def test_a_crash_that_a_late_report_of_preemption_explains_is_no_failure(lab, cloud, gcloud, monkeypatch):
    monkeypatch.setattr(supervisor, "SETTLE_ROUNDS", 3)
    looks = []

    def preempt_two_looks_after_the_crash(command):
        if "describe" in command and len(list(cloud.root.glob("hosts/*/*/tasks/run-1.exit"))) == 2:
            looks.append(command)
            if len(looks) == 3:
                cloud.preempt()

    gcloud.interfere = preempt_two_looks_after_the_crash
    lab.trainer("((attempt == 2))")
    lab.launch(policy={"max_failures": 1}).result()
    assert lab.progress().preemptions == 1


def test_a_hung_survivor_is_killed(lab, monkeypatch):
    monkeypatch.setattr(supervisor, "SAVE_SECONDS", 0.1)
    lab.trainer("""((attempt == 2)) && exit
        if ((WORKER == 0)); then trap '' TERM; touch "$FAKE_CLOUD/go"; linger; fi
        until [ -e "$FAKE_CLOUD/go" ]; do sleep 0.05; done; exit 1""")
    lab.launch().result()
    assert "Killing them" in lab.log()
    assert "status 1 on worker 1" in lab.log()


def test_a_worker_that_lost_its_processes_is_noticed(lab, cloud):
    lab.trainer("((attempt == 2)) || kill -KILL $PPID")
    lab.launch().result()
    assert "vanished" in lab.log()


def test_a_failed_set_up_is_shown_and_the_slice_deleted(lab, cloud, monkeypatch):
    monkeypatch.setenv("FAKE_UV_ERROR", "No solution found for einopz")
    with pytest.raises(RunFailed, match=r"(?s)Set-up exited.*einopz"):
        lab.launch(policy={"max_failures": 2}).result()
    assert not lab.starts()
    assert not cloud.ours()


def test_lack_of_capacity_is_waited_out(lab, cloud):
    cloud.create_errors = [NO_CAPACITY] * (CREATE_TRIES + 1)
    lab.trainer("")
    lab.launch(policy={"poll_seconds": 0.01}).result()
    assert attempts(lab) == [1]


@pytest.mark.parametrize("api", ["tpu", "compute"])
def test_lack_of_quota_is_reported_at_once_and_half_made_slices_are_removed(lab, cloud, api):
    cloud.create_errors = [NO_QUOTA, NO_QUOTA]
    with pytest.raises(UserError, match="Quota limit"):
        lab.launch(api=api).result()
    assert len(cloud.create_errors) == 1
    assert not cloud.ours()


def test_a_queue_is_waited_in_and_a_failed_request_is_deleted(lab, cloud):
    failed = {"state": "FAILED", "failedData": {"error": {"message": "The runtime version is wrong"}}}
    cloud.queue_states = [{"state": "WAITING_FOR_RESOURCES"}, {"state": "PROVISIONING"}, failed]
    with pytest.raises(UserError, match="runtime version is wrong"):
        lab.launch(queued=True).result()
    assert "WAITING_FOR_RESOURCES" in lab.log()
    assert not cloud.ours()


def test_a_refused_login_is_reported_before_anything_is_made(lab, cloud, gcloud):
    gcloud.interfere = lambda command: (
        1,
        "",
        "ERROR: You do not have an active account. Run gcloud auth login",
    )
    with pytest.raises(UserError, match="gcloud auth login"):
        lab.launch().result()
    assert len(gcloud.commands) == 1


def test_lack_of_permission_to_create_is_not_taken_for_a_slice_left_behind(lab, gcloud):
    denied = (1, "", "ERROR: PERMISSION_DENIED: Permission 'tpu.nodes.create' denied")
    gcloud.interfere = lambda command: None if "describe" in command else denied
    with pytest.raises(UserError, match="PERMISSION_DENIED"):
        lab.launch().result()
    assert not lab.progress().requested


def test_losing_our_own_network_does_not_harm_the_run(lab, cloud, gcloud, monkeypatch):
    monkeypatch.setattr(supervisor, "SILENCE_SECONDS", 0.05)
    lab.trainer(UNTIL_TOLD)
    run = lab.launch()
    lab.until(lambda: len(lab.starts()) == 2)
    gcloud.interfere, before = lambda command: OFFLINE, len(gcloud.commands)
    lab.until(lambda: len(gcloud.commands) > before + 8)
    gcloud.interfere = lambda command: None
    (cloud.root / "go").touch()
    run.result()
    assert (attempts(lab), creations(cloud)) == ([1], 1)


def test_a_slice_that_goes_silent_is_replaced(lab, cloud, monkeypatch):
    monkeypatch.setattr(supervisor, "SILENCE_SECONDS", 0.05)
    lab.trainer("((attempt > 1)) || linger")
    run = lab.launch()
    lab.until(lambda: len(lab.starts()) == 2)
    kill_tasks(cloud.homes()[1].rename(cloud.root / "unplugged"))
    run.result()
    assert creations(cloud) == 2


def test_a_firewall_ends_the_launch_with_the_cure(lab, cloud, gcloud, monkeypatch):
    monkeypatch.setattr(supervisor, "SILENCE_SECONDS", 0.05)
    gcloud.interfere = lambda command: (255, "", "Connection timed out") if "ssh" in command else None
    with pytest.raises(UserError, match="firewall"):
        lab.launch().result()
    assert creations(cloud) == 1
    assert not cloud.ours()


def test_a_slice_that_cannot_be_deleted_is_not_forgotten(lab, cloud, gcloud):
    gcloud.interfere = lambda command: OFFLINE if "delete" in command else None
    lab.trainer("")
    with pytest.raises(RunFailed, match=r"(?s)Finished.*still be billed"):
        lab.launch(policy={"poll_seconds": 0.01}).result()
    with pytest.raises(RunFailed, match="still be billed"):
        lifecycle.delete("demo", Gcloud())
    gcloud.interfere = lambda command: None
    lifecycle.delete("demo", Gcloud())
    assert (cloud.ours(), record.names()) == ([], [])


class Killed(BaseException):
    pass


@pytest.mark.parametrize("api", ["tpu", "compute"])
def test_a_supervisor_killed_after_each_kind_of_command_picks_up_without_repeating_anything(
    lab, cloud, gcloud, monkeypatch, api
):
    cloud.hosts, seen = 1, set()

    def die_after_a_new_command(self, command, timeout):
        answer = gcloud(command, timeout)
        if (kind := " ".join(command).split("read_log")[0]) not in seen:
            seen.add(kind)
            raise Killed
        return answer

    monkeypatch.setattr(Gcloud, "execute", die_after_a_new_command)
    lab.trainer("echo trained")
    deaths = 0
    while deaths < 40:
        try:
            if deaths:
                lifecycle.resume("demo", Gcloud())
            else:
                lab.launch(api=api, tpu="v6e-8").result()
            break
        except Killed:
            deaths += 1
    assert 10 <= deaths < 40
    assert attempts(lab) == [1]
    assert len(cloud.events) == len(set(cloud.events))
    assert not cloud.ours()


def test_the_same_command_picks_up_a_live_launch_and_a_different_one_is_refused(lab, cloud):
    lab.trainer(UNTIL_TOLD)
    first = lab.launch(project="")
    lab.until(lambda: len(lab.starts()) == 2)
    with pytest.raises(UserError, match="already has a supervisor"):
        lab.launch().result()
    first.kill()
    with pytest.raises(UserError, match="differs in: overrides"):
        lab.launch(job={"overrides": {"seed": "1"}}).result()
    (cloud.root / "go").touch()
    lab.launch(project="").result()
    assert (attempts(lab), creations(cloud)) == ([1], 1)
    assert record.Record.load("demo").request.machines.project == PROJECT


@pytest.mark.parametrize("supervised", [True, False])
def test_stop_saves_and_deletes_and_resume_carries_on(lab, cloud, supervised):
    lab.trainer("((attempt > 1)) || linger")
    run = lab.launch()
    lab.until(lambda: len(lab.starts()) == 2)
    if not supervised:
        run.kill()
    assert cli.main(["launch", "stop"]) == 0
    if supervised:
        with pytest.raises(Interrupted, match="launch resume demo"):
            run.result()
    assert "saved" in lab.log()
    assert not cloud.ours()
    assert cli.main(["launch", "resume", "demo"]) == 0
    assert (attempts(lab), lab.progress().preemptions) == ([1, 2], 0)


def test_delete_ends_a_queued_launch_and_forgets_it(lab, cloud):
    cloud.queue_states = [{"state": "WAITING_FOR_RESOURCES"}] * 10**5
    run = lab.launch(queued=True, policy={"poll_seconds": 3600, "keep": True})
    lab.until(cloud.ours)
    assert cli.main(["launch", "delete", "demo"]) == 0
    assert (cloud.ours(), record.names()) == ([], [])
    with pytest.raises(Interrupted):
        run.result()


def test_a_kept_slice_is_used_again_with_new_code(lab, cloud):
    lab.trainer("[[ $* == *seed=1* ]] || exit 2")
    with pytest.raises(UserError):
        lab.launch(policy={"keep": True}).result()
    lab.launch(job={"overrides": {"seed": "1"}}).result()
    assert creations(cloud) == 1
    assert not cloud.ours()


def test_a_sweep_runs_a_shard_a_slice_and_the_last_one_ranks(lab, cloud):
    cloud.hosts = 1
    lab.trainer("if [[ $* == *shard=1/3 && $attempt == 1 ]]; then linger; fi")
    run = lab.launch(slices=3, job={"sweep": True})
    lab.until(lambda: len(lab.starts()) == 3 and len(cloud.ours()) == 1)
    cloud.preempt("-s1")
    run.result()
    assert sorted((machine[-2:], attempt, last) for machine, _, attempt, last in lab.starts()) == [
        ("s0", "1", "--shard=0/3"),
        ("s1", "1", "--shard=1/3"),
        ("s1", "2", "--shard=1/3"),
        ("s1", "3", "--platform=tpu"),
        ("s2", "1", "--shard=2/3"),
    ]
    assert not cloud.ours()


def test_status_and_logs(lab, cloud, capsys):
    lab.trainer('echo "I am worker $WORKER"; ((WORKER == 1)) && seq 100; linger')
    run = lab.launch()
    lab.until(lambda: len(lab.starts()) == 2 and "\n100\n" in lab.log())  # The talkative worker is followed.
    assert cli.main(["launch", "status", "--json"]) == 0
    (status,) = json.loads(capsys.readouterr().out)
    assert status["supervised"]
    assert (status["shards"][0]["slice"], status["shards"][0]["run"]) == ("ready", "running")
    assert cli.main(["launch", "logs", "demo", "--worker=0"]) == 0
    assert capsys.readouterr().out == "I am worker 0\n"
    assert cli.main(["launch", "logs", "demo", "--worker=2"]) == 2
    run.kill()
    assert cli.main(["launch", "status", "demo"]) == 0
    assert "No supervisor is running" in capsys.readouterr().out
    followed = io.BytesIO()
    follower = lab.in_thread(lambda gcloud: watch.logs("demo", gcloud, followed, follow=True))
    lab.until(followed.getvalue)
    for home in cloud.homes():
        kill_tasks(home, signal.SIGTERM)
    follower.result()
    assert followed.getvalue().endswith(b"saved\n")
    lifecycle.stop("demo", Gcloud())
    assert cli.main(["launch", "logs"]) == 0
    assert "I am worker 1" in capsys.readouterr().out


def test_the_log_is_found_on_whichever_worker_has_jaxs_first_process(lab, cloud, capsys):
    lab.trainer(f'seq 1000; ((WORKER == 1)) && echo "Step 1"; touch "$FAKE_CLOUD/said-$WORKER"; {UNTIL_TOLD}')
    lab.go_home(lab.launch(), workers=2)
    lab.until((cloud.root / "said-1").exists)
    assert cli.main(["launch", "logs"]) == 0
    assert "Step 1" in capsys.readouterr().out
    (cloud.root / "go").touch()
    lifecycle.resume("demo", Gcloud())
    assert "Step 1" in lab.log()


def test_users_text_stays_text(lab, cloud, gcloud, tmp_path):
    text = f"""a  b'c"d $(touch {tmp_path}/ran) `touch {tmp_path}/ran`; $HOME \\ * é\nnext # &"""
    job = {"config": f"quickstart:{text}", "workdir": f"gs://b/{text}", "overrides": {text: text}}
    lab.trainer('printf %s "$NOTE" >"$FAKE_CLOUD/note"; ((attempt == 2))')
    cloud.hosts = 1
    lab.launch(job=job | {"env": {"NOTE": text}, "setup": 'echo "set up" >>"$FAKE_CLOUD/setups"'}).result()
    assert (cloud.root / "arguments").read_text().split("\0")[:-1] == [
        *["-m", "vit_jax", "train", f"--config=quickstart:{text}", f"--workdir=gs://b/{text}"],
        *[f"--config.{text}={text}", "--platform=tpu"],
    ]
    assert (cloud.root / "note").read_text() == text
    assert (cloud.root / "setups").read_text() == "set up\n" * 2
    assert not (tmp_path / "ran").exists()
    assert not any("touch" in word for command in gcloud.commands for word in command)


def test_with_systemd_the_run_is_a_unit_that_passes_on_the_shutdown_signal(lab, cloud, tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_SYSTEMD", str(tmp_path / "units"))
    lab.trainer("if ((attempt == 1)); then kill -TERM $PPID; linger; fi")
    lab.launch(policy={"max_failures": 1}).result()
    units = (tmp_path / "units").read_text()
    assert units.count("--property=KillMode=mixed") == units.count("--property=KillMode=process") == 4
    assert "saved" in lab.log()


def test_lost_workers_do_not_add_up_while_the_run_gets_further(lab, cloud):
    cloud.hosts = 1
    lab.trainer(
        "until [[ -e ../tasks/run-$attempt.step ]]; do sleep 0.01; done\n"
        'echo $((attempt * 100)) >"$FAKE_CLOUD/step"; ((attempt == 4)) || kill -KILL $PPID'
    )
    lab.launch(policy={"max_failures": 2}).result()
    assert attempts(lab) == [1, 2, 3, 4]
