"""Compute Engine: a template, a workload policy that gives the topology, and an instance group."""

from vit_jax.launch.cloud.gcloud import CloudError, Command
from vit_jax.launch.cloud.plane import LABEL, SSH_FLAGS, Phase, Plane, Sighting, Worker, given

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
