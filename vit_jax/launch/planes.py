"""The control planes that make slices, and what the supervisor needs of them."""

import abc
import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any

from vit_jax.launch.gcloud import LONG_SECONDS, CloudError, Command, Gcloud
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


@dataclasses.dataclass
class Plane(abc.ABC):
    """The machines of one shard. Every resource is called `name`, which no other launch can have."""

    gcloud: Gcloud
    machines: Machines
    name: str
    slices: int
    boot_script: str  # A local file, which every worker runs as it boots.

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
        self._run(self.create_commands(), is_done=lambda error: error.already_exists)

    def delete(self) -> None:
        self._run(self.delete_commands(), is_done=lambda error: error.not_found)

    def _run(self, commands: list[Command], is_done: Callable[[CloudError], bool]) -> None:
        for command in commands:
            try:
                self.gcloud.run(command, LONG_SECONDS)
            except CloudError as error:
                if not is_done(error):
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


# The Cloud TPU API: nodes made directly, or through a queued resource.


_LOST_NODE = {"PREEMPTED", "TERMINATED", "STOPPING", "STOPPED", "DELETING", "HIDING", "HIDDEN"}
_LOST_REQUEST = {"SUSPENDING", "SUSPENDED", "DELETING"}
_IN_LINE = {"ACCEPTED", "WAITING_FOR_RESOURCES"}


class TpuNodes(Plane):
    @property
    def nodes(self) -> list[str]:
        return [self.name] if self.slices == 1 else [f"{self.name}-{i}" for i in range(self.slices)]

    def create_commands(self) -> list[Command]:
        flags = self._node_flags(runtime_flag="--version")
        return [self._command("tpus", "tpu-vm", "create", self.name, *flags)]

    def look_commands(self) -> list[Command]:
        return [self._describe_node(node) for node in self.nodes]

    def delete_commands(self) -> list[Command]:
        return [self._command("tpus", "tpu-vm", "delete", self.name)]

    def look(self) -> Sighting:
        workers = []
        for name in self.nodes:
            node = self.gcloud.look_up(self._describe_node(name))
            if node is None:
                return Sighting(Phase.ABSENT)
            state = node.get("state", "")
            if state != "READY":
                return Sighting(Phase.LOST if state in _LOST_NODE else Phase.PENDING, state)
            workers += [Worker(name, number) for number in range(_count_workers(node))]
        return Sighting(Phase.READY if workers else Phase.PENDING, "READY", workers)

    def example_workers(self) -> list[Worker]:
        return [Worker(node) for node in self.nodes]

    def copy_command(self, worker: Worker, source: str, target: str) -> Command:
        # With --worker=all, scp fails for anyone whose ssh-agent holds other keys but not gcloud's.
        flags = [f"--worker={worker.number}", *self._route()]
        return self._command("tpus", "tpu-vm", "scp", source, f"{worker.machine}:{target}", *flags)

    def shell_command(self, worker: Worker, line: str) -> Command:
        return self._ssh(worker.machine, str(worker.number), line)

    def broadcast_commands(self, workers: Sequence[Worker], line: str) -> list[Command]:
        return [self._ssh(node, "all", line) for node in self.nodes]

    def _ssh(self, node: str, which: str, line: str) -> Command:
        flags = [f"--worker={which}", f"--command={line}", *SSH_FLAGS, *self._route()]
        return self._command("tpus", "tpu-vm", "ssh", node, *flags)

    def _describe_node(self, node: str) -> Command:
        return self._command("tpus", "tpu-vm", "describe", node, "--format=json")

    def _node_flags(self, runtime_flag: str) -> list[str]:
        machines = self.machines
        return [
            f"--accelerator-type={machines.accelerator.api_name}",
            f"{runtime_flag}={machines.runtime or machines.accelerator.generation.runtime_version}",
            f"--labels={LABEL}={self.name}",
            *given(
                spot=machines.spot,
                network=machines.network,
                subnetwork=machines.subnetwork,
                service_account=machines.service_account,
                internal_ips=machines.internal_ips,
            ),
            *self._boot_flags(),
            *machines.create_flags,
        ]


class QueuedTpuNodes(TpuNodes):
    def create_commands(self) -> list[Command]:
        several = [f"--node-count={self.slices}", f"--node-prefix={self.name}"]
        naming = several if self.slices > 1 else [f"--node-id={self.name}"]
        return [self._queue("create", *naming, *self._node_flags(runtime_flag="--runtime-version"))]

    def look_commands(self) -> list[Command]:
        return [self._queue("describe", "--format=json"), *super().look_commands()]

    def delete_commands(self) -> list[Command]:
        return [self._queue("delete", "--force")]  # --force deletes the nodes too.

    def look(self) -> Sighting:
        queued = self.gcloud.look_up(self._queue("describe", "--format=json"))
        if queued is None:
            return Sighting(Phase.ABSENT)
        status = queued.get("state", {})
        state = status.get("state", "")
        if state == "FAILED":
            error = status.get("failedData", {}).get("error", {})
            code = f" (code {error['code']})" if "code" in error else ""
            return Sighting(Phase.REFUSED, error.get("message", state) + code)
        if state != "ACTIVE":
            phase = Phase.LOST if state in _LOST_REQUEST else Phase.PENDING
            return Sighting(phase, state, in_line=state in _IN_LINE)
        nodes = super().look()
        return Sighting(Phase.LOST, "a node is gone") if nodes.phase == Phase.ABSENT else nodes

    def _queue(self, verb: str, *flags: str) -> Command:
        return self._command("tpus", "queued-resources", verb, self.name, *flags)


def _count_workers(node: dict[str, Any]) -> int:
    """A worker has one endpoint on each of the node's networks."""
    return len(node.get("networkEndpoints", [])) // max(1, len(node.get("networkConfigs", [])))


# Compute Engine: a template, a workload policy that gives the topology, and an instance group.


_LOST = {"STOPPING", "STOPPED", "TERMINATED", "SUSPENDING", "SUSPENDED"}


class InstanceGroup(Plane):
    @property
    def _hosts(self) -> int:
        return self.machines.accelerator.hosts

    def create_commands(self) -> list[Command]:
        machines, accelerator = self.machines, self.machines.accelerator
        template = self._template(
            "create",
            f"--machine-type={accelerator.machine_type}",
            "--maintenance-policy=TERMINATE",
            "--image-project=ubuntu-os-accelerator-images",
            f"--image-family={machines.runtime or accelerator.generation.image_family}",
            "--boot-disk-size=200GB",
            "--scopes=cloud-platform",  # The default scopes cannot write to a bucket.
            f"--labels={LABEL}={self.name}",
            *(["--provisioning-model=SPOT", "--instance-termination-action=STOP"] if machines.spot else []),
            *given(
                network=machines.network,
                subnet=machines.subnetwork,
                region=machines.region if machines.subnetwork else "",
                service_account=machines.service_account,
                no_address=machines.internal_ips,
            ),
            *self._boot_flags(),
            *machines.create_flags,
        )
        # A repaired VM would not rejoin its slice, so the supervisor replaces the whole group.
        group = [
            f"--size={self._hosts}",
            f"--template={self.name}",
            "--default-action-on-vm-failure=do-nothing",
        ]
        if self._hosts == 1:
            return [template, self._group("create", *group)]
        policy = self._policy(
            ["create", "workload-policy"],
            "--type=high-throughput",
            f"--accelerator-topology={accelerator.topology}",
        )
        path = (
            f"projects/{machines.project or 'PROJECT'}/regions/{machines.region}/resourcePolicies/{self.name}"
        )
        group += ["--target-size-policy-mode=bulk", f"--workload-policy={path}"]
        return [template, policy, self._group("create", *group)]

    def look_commands(self) -> list[Command]:
        return [self._group("describe", "--format=json"), self._group("list-instances", "--format=json")]

    def delete_commands(self) -> list[Command]:
        policy = [self._policy(["delete"])] if self._hosts > 1 else []
        return [self._group("delete"), *policy, self._template("delete")]

    def look(self) -> Sighting:
        describe, list_instances = self.look_commands()
        group = self.gcloud.look_up(describe)
        if group is None:
            return Sighting(Phase.ABSENT)
        members = self.gcloud.look_up(list_instances) or []
        states = [member.get("instanceStatus", "") for member in members]
        if lost := _LOST.intersection(states):
            return Sighting(Phase.LOST, min(lost))
        if states.count("RUNNING") == self._hosts:
            names = sorted(member["instance"].rpartition("/")[2] for member in members)
            return Sighting(Phase.READY, "RUNNING", [Worker(name) for name in names])
        bulk = group.get("status", {}).get("bulkInstanceOperation", {}).get("lastProgressCheck", {})
        failures = [bulk.get("error", {}), *(m.get("lastAttempt", {}).get("errors", {}) for m in members)]
        errors = [
            CloudError(f"{error.get('code', '')} {error.get('message', '')}".strip())
            for failure in failures
            for error in failure.get("errors", [])
        ]
        # The group keeps trying by itself, even when it never can succeed.
        if errors and all(error.no_quota or error.forbidden for error in errors):
            return Sighting(Phase.REFUSED, str(errors[0]))
        detail = " ".join([f"{states.count('RUNNING')} of {self._hosts} VMs up", *map(str, errors[:1])])
        return Sighting(Phase.PENDING, detail, in_line=bool(errors) or not any(states))

    def example_workers(self) -> list[Worker]:
        return [Worker("INSTANCE")]

    def copy_command(self, worker: Worker, source: str, target: str) -> Command:
        return self._command("scp", source, f"{worker.machine}:{target}", *self._route())

    def shell_command(self, worker: Worker, line: str) -> Command:
        return self._command("ssh", worker.machine, f"--command={line}", *SSH_FLAGS, *self._route())

    def _template(self, verb: str, *flags: str) -> Command:
        return self._command("instance-templates", verb, self.name, *flags, zonal=False)

    def _policy(self, verb: list[str], *flags: str) -> Command:
        region = f"--region={self.machines.region}"
        return self._command("resource-policies", *verb, self.name, *flags, region, zonal=False)

    def _group(self, verb: str, *flags: str) -> Command:
        return self._command("instance-groups", "managed", verb, self.name, *flags)
