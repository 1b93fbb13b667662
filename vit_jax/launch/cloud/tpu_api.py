"""The Cloud TPU API: nodes made directly, or through a queued resource."""

from collections.abc import Sequence
from typing import Any

from vit_jax.launch.cloud.gcloud import Command
from vit_jax.launch.cloud.plane import LABEL, SSH_FLAGS, Phase, Plane, Sighting, Worker, given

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
