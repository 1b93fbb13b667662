"""What the user asked to launch: the machines, and the job to run on them."""

import dataclasses
import re

from vit_jax.errors import UserError, check_choice, check_range
from vit_jax.planning.slices import Slice, find_slice


@dataclasses.dataclass(frozen=True)
class Generation:
    api_name: str
    gke_label: str
    runtime_version: str | None  # None: not on the Cloud TPU API.
    machine_prefix: str | None = None  # None: not on Compute Engine.
    image_family: str = "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"


GENERATIONS = {
    "v4": Generation("v4", "tpu-v4-podslice", "tpu-ubuntu2204-base"),
    "v5e": Generation("v5litepod", "tpu-v5-lite-podslice", "v2-alpha-tpuv5-lite"),
    "v5p": Generation("v5p", "tpu-v5p-slice", "v2-alpha-tpuv5", "ct5p-hightpu"),
    "v6e": Generation("v6e", "tpu-v6e-slice", "v2-alpha-tpuv6e", "ct6e-standard"),
    "v7": Generation("tpu7x", "tpu7x", None, "tpu7x-standard", "ubuntu-accel-2404-amd64-tpu-tpu7x"),
}


class Accelerator(Slice):
    """A slice, with Google Cloud's names. The Cloud TPU API chooses its hosts for itself, and is asked."""

    @property
    def generation(self) -> Generation:
        return GENERATIONS[self.tpu.name]

    @property
    def api_name(self) -> str:
        return self.name.replace(self.tpu.name, self.generation.api_name)

    @property
    def machine_type(self) -> str:
        return f"{self.generation.machine_prefix}-{self.chips_per_host}t"


def parse_accelerator(name: str) -> Accelerator:
    found = find_slice(name)
    if found.tpu.name not in GENERATIONS:
        raise UserError(f"`launch` cannot create a {name}. It knows {', '.join(GENERATIONS)}.")
    return Accelerator(found.name, found.tpu, found.shape)


APIS = ("tpu", "compute")
PYTHONS = ("3.11", "3.12", "3.13")
LONGEST_NAME = 36  # Google allows 63 characters, and we and they add suffixes.


@dataclasses.dataclass(frozen=True)
class Machines:
    tpu: str
    zone: str = ""  # Or several, with commas, to try in turn.
    project: str = ""
    api: str = ""  # Empty: the Cloud TPU API, where it has this generation.
    spot: bool = False
    queued: bool = False
    slices: int = 1
    runtime: str = ""
    network: str = ""
    subnetwork: str = ""
    service_account: str = ""
    internal_ips: bool = False
    create_flags: list[str] = dataclasses.field(default_factory=list)

    @property
    def accelerator(self) -> Accelerator:
        return parse_accelerator(self.tpu)

    @property
    def plane(self) -> str:
        return self.api or ("tpu" if self.accelerator.generation.runtime_version else "compute")

    @property
    def zones(self) -> list[str]:
        return self.zone.split(",")

    @property
    def region(self) -> str:
        return self.zones[0].rpartition("-")[0]

    @property
    def has_startup_script(self) -> bool:
        """Whether the user's flags leave no room for ours."""
        return any(re.match(r"--metadata(-from-file|.*startup-script)", flag) for flag in self.create_flags)

    def in_zone(self, zone: str) -> "Machines":
        return dataclasses.replace(self, zone=zone)


@dataclasses.dataclass(frozen=True)
class Job:
    config: str
    workdir: str
    overrides: dict[str, str] = dataclasses.field(default_factory=dict)
    sweep: bool = False
    python: str = "3.12"
    include: list[str] = dataclasses.field(default_factory=list)
    pip: list[str] = dataclasses.field(default_factory=list)
    env: dict[str, str] = dataclasses.field(default_factory=dict)
    setup: str = ""
    mounts: list[str] = dataclasses.field(default_factory=list)
    benchmark: bool = False
    overwrite: bool = False  # Passed on to the workers' command, as are the imports.
    imports: list[str] = dataclasses.field(default_factory=list)

    @property
    def command(self) -> str:
        return "benchmark" if self.benchmark else "sweep" if self.sweep else "train"

    @property
    def addresses(self) -> list[str]:
        """The requirements that are fetched from an address, any part of which may be a secret."""
        return [requirement for requirement in self.pip if "://" in requirement or "@" in requirement]

    @property
    def variables(self) -> dict[str, str]:
        """All that may hold a secret. It reaches the workers as variables, and is never in an image."""
        for_set_up = {"VIT_JAX_PIP": "\n".join(self.addresses), "VIT_JAX_SETUP": self.setup}
        return self.env | {name: value for name, value in for_set_up.items() if value}

    def path(self, name: str) -> str:
        return f"{self.workdir.rstrip('/')}/{name}"


@dataclasses.dataclass(frozen=True)
class Policy:
    """How to supervise. Unlike the rest, it may change while a launch is live."""

    keep: bool = False
    max_failures: int = 3
    poll_seconds: float = 30.0
    max_hours: float | None = None  # By the clock, from the start of the launch.

    def check(self) -> None:
        check_range("--max_failures", self.max_failures, 1)
        check_range("--poll_seconds", self.poll_seconds, 0.01, 3600)
        if self.max_hours is not None:
            check_range("--max_hours", self.max_hours, 0.01, 100_000)


@dataclasses.dataclass(frozen=True)
class Request:
    name: str
    machines: Machines
    job: Job
    policy: Policy = Policy()

    @property
    def shards(self) -> int:
        """Separate runs: a sweep has one a slice, whereas training joins its slices into one."""
        return self.machines.slices if self.job.sweep else 1

    @property
    def slices_per_shard(self) -> int:
        return self.machines.slices // self.shards

    def check(self) -> None:
        """Checks what matters however the job is submitted."""
        check_name(self.name)
        parse_accelerator(self.machines.tpu)
        check_range("--slices", self.machines.slices, 1, 256)
        self.policy.check()
        check_choice("--python", self.job.python, PYTHONS)
        zones = self.machines.zones if self.machines.zone else []
        for zone in zones:
            if not re.fullmatch(r"[a-z]+-[a-z]+\d+-[a-z][a-z0-9]*", zone):
                raise UserError(
                    f"--zone: {zone!r} is not a zone. One looks like us-east5-a, and several like "
                    "us-east5-a,us-east5-b."
                )
            if zones.count(zone) > 1:
                raise UserError(f"--zone names {zone} twice.")
        for variable in self.job.env:
            if not re.fullmatch(r"[A-Za-z_]\w*", variable, re.ASCII):  # It may be a secret, so is not shown.
                raise UserError("One --env starts with what is not a variable's name. Use --env=NAME=VALUE.")
        for mount in self.job.mounts:
            if not mount.startswith("/"):
                raise UserError(f"--mount={mount} must be an absolute path on the workers.")
        for requirement in self.job.pip:
            if "\n" in requirement or not requirement[:1].isalnum():
                raise UserError("One --pip is not one requirement, such as --pip=einops==0.8.1.")

    def check_for_gcloud(self) -> None:
        machines, generation = self.machines, self.machines.accelerator.generation
        if not machines.zone:
            raise UserError("Say where to create the TPU, as in --zone=us-east5-a.")
        check_choice("--api", machines.plane, APIS)
        if machines.plane == "tpu" and not generation.runtime_version:
            raise UserError(f"The Cloud TPU API has no {machines.tpu}. Use --api=compute.")
        if machines.plane == "compute" and not generation.machine_prefix:
            raise UserError(f"Compute Engine has no {machines.tpu}. Use --api=tpu.")
        if machines.plane == "compute" and machines.queued:
            raise UserError(
                "--queued belongs to --api=tpu. Drop it: an instance group waits for capacity anyway."
            )
        if self.slices_per_shard > 1 and not machines.queued:
            raise UserError("Training across several slices needs --queued (on --api=tpu) or --emit=jobset.")
        for flag in machines.create_flags:
            if not flag.startswith("--"):
                raise UserError(f"{flag!r} is not a flag. Write, for example, --create_flag=--reserved.")
            if re.fullmatch("--(zone|project|node-(id|prefix|count))", flag.partition("=")[0]):
                raise UserError(
                    f"--create_flag={flag} would make a TPU that the launcher could not find again."
                )


def check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name) or len(name) > LONGEST_NAME:
        raise UserError(
            f"{name!r} cannot name a launch. Use up to {LONGEST_NAME} lower-case letters, digits and "
            "hyphens, starting with a letter."
        )


def default_name(workdir: str) -> str:
    """The workdir's last part, in the characters that Google allows in a name."""
    name = re.sub(r"[^a-z0-9]+", "-", workdir.rstrip("/").rpartition("/")[2].lower()).strip("-")
    return (name if name[:1].isalpha() else f"run-{name}")[:LONGEST_NAME].rstrip("-")
