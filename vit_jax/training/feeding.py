"""Moves each host's rows of a batch onto its devices, ahead of the step."""

import collections
import concurrent.futures
import functools
from collections.abc import Generator, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from vit_jax.errors import UserError
from vit_jax.training import sharding


@functools.cache
def _own_shards(mesh: Mesh) -> tuple[int, ...]:
    """Which of the batch's shards this host's devices hold."""
    by_shard = mesh.devices.reshape(sharding.batch_shards(mesh), -1)
    held = [{device.process_index for device in devices} for devices in by_shard]
    if any(len(hosts) > 1 for hosts in held):
        raise UserError(
            f"mesh.tensor={mesh.shape['tensor']} would split one example across hosts. Keep it within a"
            f" host's {len(mesh.local_devices)} devices, and use mesh.fsdp for the rest."
        )
    return tuple(shard for shard, hosts in enumerate(held) if jax.process_index() in hosts)


def host_share(mesh: Mesh) -> dict[str, int]:
    """The `host` and `num_hosts` arguments of the data pipeline."""
    own = _own_shards(mesh)
    num_hosts = sharding.batch_shards(mesh) // len(own)
    if is_in_host_order(mesh):
        return {"host": own[0] // len(own), "num_hosts": num_hosts}
    return {"host": jax.process_index(), "num_hosts": num_hosts}


@functools.cache
def is_in_host_order(mesh: Mesh) -> bool:
    """Whether each host's shards are neighbours. On a TPU torus they often are not."""
    owners = np.vectorize(lambda device: device.process_index)(mesh.devices[..., 0]).reshape(-1)
    runs = owners.reshape(len(set(owners)), -1)
    return bool((runs == runs[:, :1]).all())


def to_devices(batch: Any, mesh: Mesh) -> Any:
    """The global batch, in the pipeline's order whatever the mesh."""
    target = sharding.batch_sharding(mesh)
    if len(mesh.local_devices) == mesh.size:
        return jax.device_put(batch, target)
    placed = jax.tree.map(lambda rows: jax.make_array_from_process_local_data(target, rows), batch)
    return placed if is_in_host_order(mesh) else _reorder(mesh)(placed)


@functools.cache
def _reorder(mesh: Mesh) -> Any:
    """Sends each shard to the device that should hold it: keys and mixup pairs go by row."""
    owners = [devices[0].process_index for devices in mesh.devices.reshape(sharding.batch_shards(mesh), -1)]
    moves = [(int(holder), shard) for shard, holder in enumerate(np.argsort(owners, kind="stable"))]
    spec = sharding.batch_sharding(mesh).spec
    return jax.jit(
        jax.shard_map(
            lambda part: jax.lax.ppermute(part, spec[0], moves), mesh=mesh, in_specs=spec, out_specs=spec
        )
    )


def prefetch(batches: Iterator[Any], mesh: Mesh, depth: int = 2) -> Generator[Any, None, None]:
    """`batches` on the devices. Closing this closes them."""
    with concurrent.futures.ThreadPoolExecutor(1, "prefetch") as reader:
        ahead = collections.deque(reader.submit(next, batches, None) for _ in range(depth))
        try:
            while (batch := ahead.popleft().result()) is not None:
                ahead.append(reader.submit(next, batches, None))
                # On this thread, since hosts must launch collectives in one order. The copy is asynchronous.
                yield to_devices(batch, mesh)
        finally:
            reader.shutdown(cancel_futures=True)
            getattr(batches, "close", lambda: None)()
