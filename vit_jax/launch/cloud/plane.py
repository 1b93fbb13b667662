"""What the supervisor needs of a control plane."""

import abc
import dataclasses
import enum
from collections.abc import Sequence

from vit_jax.launch.cloud.gcloud import LONG_SECONDS, CloudError, Command, Gcloud
from vit_jax.launch.request import Machines

LABEL = "vit-jax-launch"
# Without these, ssh waits for many minutes on a machine that has been taken away.
SSH_FLAGS = ["--ssh-flag=-oConnectTimeout=20", "--ssh-flag=-oServerAliveInterval=20"]


class Phase(enum.StrEnum):
    ABSENT = "absent"
    PENDING = "pending"
    READY = "ready"
    LOST = "lost"  # Preempted or stopped: it can only be deleted.
    REFUSED = "refused"  # Google will not fill the request.


@dataclasses.dataclass(frozen=True)
class Worker:
    machine: str  # A TPU node, which has several workers, or an instance, which is one.
    number: int = 0


@dataclasses.dataclass(frozen=True)
class Sighting:
    phase: Phase
    detail: str = ""
    workers: Sequence[Worker] = ()
    in_line: bool = False  # Pending, and Google has not found the machines yet.


class Plane(abc.ABC):
    """The machines of one shard. Every resource is called `name`, which no other launch can have."""

    def __init__(
        self, gcloud: Gcloud, machines: Machines, name: str, slices: int = 1, boot_script: str = ""
    ) -> None:
        self.gcloud = gcloud
        self.machines = machines
        self.name = name
        self.slices = slices
        self.boot_script = boot_script  # A local file, which every worker runs as it boots.

    @abc.abstractmethod
    def create_commands(self) -> list[Command]: ...

    @abc.abstractmethod
    def look_commands(self) -> list[Command]: ...

    @abc.abstractmethod
    def delete_commands(self) -> list[Command]:
        """The first deletes all that is billed."""

    @abc.abstractmethod
    def look(self) -> Sighting: ...

    @abc.abstractmethod
    def example_workers(self) -> list[Worker]:
        """Stand for the workers in a dry run, which cannot ask for them."""

    @abc.abstractmethod
    def copy_command(self, worker: Worker, source: str, target: str) -> Command: ...

    @abc.abstractmethod
    def shell_command(self, worker: Worker, line: str) -> Command: ...

    def broadcast_commands(self, workers: Sequence[Worker], line: str) -> list[Command]:
        return [self.shell_command(worker, line) for worker in workers]

    def create(self) -> None:
        """Safe to repeat, as after a supervisor that died half-way."""
        for command in self.create_commands():
            try:
                self.gcloud.run(command, LONG_SECONDS)
            except CloudError as error:
                if not error.already_exists:
                    raise

    def delete(self) -> None:
        for command in self.delete_commands():
            try:
                self.gcloud.run(command, LONG_SECONDS)
            except CloudError as error:
                if not error.not_found:
                    raise

    def _command(self, *words: str, zonal: bool = True) -> Command:
        place = given(zone=self.machines.zone if zonal else "", project=self.machines.project)
        return ["compute", *words, *place, "--quiet"]

    def _boot_flags(self) -> list[str]:
        separator = "^\t^" if "," in self.boot_script else ""  # See `gcloud topic escaping`.
        return given(metadata_from_file=self.boot_script and f"{separator}startup-script={self.boot_script}")

    def _route(self) -> list[str]:
        return given(internal_ip=self.machines.internal_ips)


def given(**values: str | bool) -> list[str]:
    """gcloud flags for the values that are set."""
    flags = {f"--{name.replace('_', '-')}": value for name, value in values.items() if value}
    return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]
