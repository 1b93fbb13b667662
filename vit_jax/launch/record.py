"""What is remembered of a launch on this machine, so that any later command can pick it up."""

import contextlib
import dataclasses
import enum
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import filelock

from vit_jax import migrations, storage
from vit_jax.errors import UserError, check_choice
from vit_jax.launch.gcloud import Gcloud
from vit_jax.launch.planes import InstanceGroup, Plane, QueuedTpuNodes, TpuNodes
from vit_jax.launch.request import Request, check_name

T = TypeVar("T")
FORMAT = 3
_NO_OTHER_KEYS = {"extra": "forbid"}  # A misspelt key would pass for one at its default.


class Outcome(enum.StrEnum):
    NONE = ""
    FINISHED = "finished"
    STOPPED = "stopped"
    EXPIRED = "out of time"  # --max_hours.
    REFUSED = "refused"  # The user's mistake.
    FAILED = "failed"


@dataclasses.dataclass
class Progress:
    """One shard's story so far. Each change is saved before it is acted on."""

    __pydantic_config__ = _NO_OTHER_KEYS

    attempt: int = 1
    requested: bool = False  # Resources may exist under the shard's name.
    held: bool = False  # The current slice has been seen ready.
    reached: bool = False  # Some worker has answered, on this slice or an earlier one.
    preemptions: int = 0
    failures: int = 0  # Since the run last got further.
    furthest_step: int = 0
    shard_done: bool = False
    summarising: bool = False  # The sweep's last shard goes on to write the table.
    log_worker: int = 0
    log_offset: int = 0
    outcome: str = Outcome.NONE
    message: str = ""
    zone: str = ""  # The only one where resources may exist. Empty: the first.
    requested_at: float = 0.0
    tended_at: float = 0.0  # When every worker last heard from a supervisor.
    interruptions: int = 0  # Exits with 75, since the run last got further.
    halted: list[str] = dataclasses.field(default_factory=list)  # The tasks that we last asked to stop.


def now() -> float:
    """The calendar's time, which unlike the monotonic clock goes on while a laptop sleeps."""
    return time.time()


def home() -> Path:
    """Not a cache: to lose a record is to lose track of machines that cost money."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return Path(os.environ.get("VIT_JAX_LAUNCHES") or state / "vit-jax/launches").absolute()


def names() -> list[str]:
    return sorted(path.parent.name for path in home().glob("*/launch.json"))


@contextlib.contextmanager
def supervising(name: str, wait: bool = False) -> Iterator[None]:
    """The right to change a launch. The lock ends with its process, however that ends."""
    home().mkdir(parents=True, exist_ok=True, mode=0o700)
    with open(home() / f"{name}.lock", "a") as lock:
        if not _take(lock.fileno(), wait, tries=25):
            raise UserError(
                f"{name} already has a supervisor. Watch it with `vit-jax launch logs {name} "
                "--follow`, or give this launch another --name."
            )
        yield


def is_supervised(name: str) -> bool:
    with contextlib.suppress(FileNotFoundError), open(home() / f"{name}.lock") as lock:
        return not _take(lock.fileno(), wait=False, tries=5)
    return False


def _take(lock: int, wait: bool, tries: int) -> bool:
    """Several tries, since `is_supervised` holds the lock for an instant."""
    for _ in range(tries):
        if filelock.lock_descriptor(lock, blocking=wait):
            return True
        time.sleep(0.01)
    return False


def _rebuilt(kind: type[T], saved: dict[str, Any], path: Path) -> T:
    try:
        return storage.typed(kind, saved)
    except ValueError as error:
        raise UserError(
            f"{path} is damaged: {error}. Restore the file. Failing that, delete any slices of"
            f" {path.parent.name} with gcloud, since they may still be billed, and remove {path.parent}."
        ) from None


@dataclasses.dataclass(frozen=True)
class Record:
    __pydantic_config__ = _NO_OTHER_KEYS

    request: Request
    token: str  # Random, and part of every resource's name: what bears it, we made.
    digest: str  # Of the bundle.
    started: float = 0.0  # --max_hours counts from here.
    guarded: bool = False  # The bundle has guard.sh, so the slices can delete themselves.

    @classmethod
    def load(cls, name: str) -> "Record":
        check_name(name)
        if not names():
            raise UserError(f"There are no launches in {home()}.")
        check_choice("launch", name, names())
        saved = storage.read_object(path := home() / name / "launch.json")
        if saved.pop("format", None) not in range(1, FORMAT + 1):
            raise UserError(f"{name} was launched by another version of vit-jax. Use that one to manage it.")
        return _rebuilt(cls, migrations.launch_record(saved), path)

    def save(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.folder.chmod(0o700)  # --env, --pip and --setup may hold secrets.
        storage.write_json(
            path := self.folder / "launch.json", {"format": FORMAT, **dataclasses.asdict(self)}
        )
        path.chmod(0o600)

    @property
    def name(self) -> str:
        return self.request.name

    @property
    def folder(self) -> Path:
        return home() / self.name

    @property
    def archive(self) -> Path:
        return self.folder / f"bundle-{self.digest}.tgz"

    @property
    def remote_folder(self) -> str:
        return f"vit-jax-{self.digest}"

    def log(self, shard: int) -> Path:
        return self.folder / f"shard-{shard}.log"

    def output(self, shard: int) -> Path:
        """What a benchmark printed."""
        return self.folder / f"shard-{shard}.out"

    @property
    def deadline(self) -> float | None:
        hours = self.request.policy.max_hours
        return hours and self.started + hours * 3600

    @property
    def expired(self) -> bool:
        return self.deadline is not None and now() >= self.deadline

    def keeps(self, progress: Progress) -> bool:
        """--keep holds on to a slice until --max_hours, but not to a request that was never filled."""
        return self.request.policy.keep and progress.held and self.order != "delete" and not self.expired

    def boot_script(self, shard: int) -> Path | None:
        """None if it has nothing to do, or if the user's flags take its place."""
        policy = self.request.policy
        needed = self.guarded and (policy.max_hours or not policy.keep)
        if not needed or self.request.machines.has_startup_script:
            return None
        return self.folder / f"shard-{shard}-boot.sh"

    def plane(self, gcloud: Gcloud, shard: int, zone: str | None = None) -> Plane:
        """In `zone`, or else wherever the shard is now."""
        zone = self.progress(shard).zone if zone is None else zone
        machines = self.request.machines.in_zone(zone or self.request.machines.zones[0])
        nodes = QueuedTpuNodes if machines.queued else TpuNodes
        kind = InstanceGroup if machines.plane == "compute" else nodes
        suffix = f"-s{shard}" if self.request.shards > 1 else ""
        name, boot_script = f"{self.name}-{self.token}{suffix}", str(self.boot_script(shard) or "")
        return kind(gcloud, machines, name, self.request.slices_per_shard, boot_script)

    def progress(self, shard: int) -> Progress:
        path = self.folder / f"shard-{shard}.json"
        if not path.exists():
            return Progress()
        progress = _rebuilt(Progress, migrations.launch_progress(storage.read_object(path)), path)
        check_choice(f"outcome in {path}:", progress.outcome, map(str, Outcome))
        return progress

    def all_progress(self) -> list[Progress]:
        return [self.progress(shard) for shard in range(self.request.shards)]

    def save_progress(self, shard: int, progress: Progress) -> None:
        storage.write_json(self.folder / f"shard-{shard}.json", dataclasses.asdict(progress))

    @property
    def order(self) -> str:
        """ "stop" or "delete", left by another command for whoever supervises."""
        try:
            return (self.folder / "order").read_text()
        except FileNotFoundError:
            return ""

    def give_order(self, order: str) -> None:
        storage.write_whole(self.folder / "order", order)
