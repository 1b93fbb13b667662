"""An estimate with no compiler: counted work, at rates that were fitted to the compiler's estimates."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import AbstractMesh

from vit_jax.models.counting import macs_of
from vit_jax.models.execution import MESH_AXES
from vit_jax.planning import cost, memory
from vit_jax.planning.cost import Charge, Cost
from vit_jax.planning.estimate import Estimate
from vit_jax.planning.memory import Memory
from vit_jax.planning.slices import Slice
from vit_jax.training import orthogonalising, sharding
from vit_jax.training.step import Learner, Step

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2", "shard_map")
_PRODUCTS = {"dot_general": "matmuls", "conv_general_dilated": "convolutions"}
_READS_A_PART = ("slice", "dynamic_slice", "gather")
_NO_ARITHMETIC = ("broadcast_in_dim", "reshape", "squeeze", "layout_constraint", "stop_gradient", "iota")
# About how many simple operations the compiler makes of each: polynomials, and the rounds of a cipher.
_OPERATIONS = {"erf": 25, "erfc": 60, "erf_inv": 40, "random_bits": 55, "threefry2x32": 110}
_SUBLANES = 8


# The amount of each kind of work in `SHARES`: FLOPs with each side rounded up to whole matrix units,
# operations or bytes.
Work = dict[str, float]


@dataclasses.dataclass(eq=False)
class _Stored:
    size: float
    born: int
    last_used: int


_Sources = frozenset[_Stored]


@dataclasses.dataclass(frozen=True)
class Count:
    work: dict[str, Work]  # Under "kernel" for Pallas, and "xla" for the rest.
    peak_bytes: float  # Beyond the function's arguments.


def count_work(jaxpr: Any, unit: int, size_of: Callable[[Any], float] | None = None) -> Count:
    """`unit` is the side of the chip's matrix unit. `size_of` gives the bytes that an array takes."""
    counter = _Counter(unit, size_of or array_bytes)
    arguments = [frozenset([_Stored(counter.size_of(v.aval), 0, 0)]) for v in jaxpr.invars]
    for sources in counter.walk(jaxpr, arguments, 1):
        counter.use(sources)
    changes = np.zeros(counter.clock + 2)
    for array in counter.stored:
        changes[array.born] += array.size
        changes[array.last_used + 1] -= array.size
    return Count(dict(counter.work), float(changes.cumsum().max()))


def array_bytes(aval: Any) -> float:
    return math.prod(aval.shape) * aval.dtype.itemsize


def _changes_layout(equation: Any) -> bool:
    """Memory holds an array's last two axes in tiles, so regrouping those axes means a copy."""
    if equation.primitive.name not in ("transpose", "reshape"):
        return False
    before, after = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    if equation.primitive.name == "transpose":
        return len(after) > 2  # A matmul takes a matrix either way round.
    if before[-2:] == after[-2:] or min(len(before), len(after)) < 2:
        return False
    return bool(before[-1] != after[-1] or before[-2] % _SUBLANES or after[-2] % _SUBLANES)


# A compiler does not store every value. Here the result of a matmul, convolution or kernel is stored, and so
# is any value that is smaller than the stored arrays that it is computed from. The rest is computed again
# wherever it is used.
class _Counter:
    def __init__(self, unit: int, size_of: Callable[[Any], float]) -> None:
        self.unit, self.size_of, self.clock = unit, size_of, 0
        self.work: dict[str, Work] = collections.defaultdict(lambda: dict.fromkeys(SHARES, 0.0))
        self.stored: list[_Stored] = []

    def walk(self, jaxpr: Any, arguments: Sequence[_Sources], trips: int) -> list[_Sources]:
        known = dict(zip(jaxpr.invars, arguments, strict=True))

        def look_up(variables: Iterable[Any]) -> list[_Sources]:
            return [
                frozenset() if isinstance(v, core.Literal) else known.get(v, frozenset()) for v in variables
            ]

        for equation in jaxpr.eqns:
            self.clock += 1
            results = self._apply(equation, look_up(equation.invars), trips)
            known.update(zip(equation.outvars, results, strict=True))
        return look_up(jaxpr.outvars)

    def use(self, sources: Iterable[_Stored]) -> float:
        for array in sources:
            array.last_used = self.clock
        return sum(array.size for array in sources)

    def _store(self, variables: Iterable[Any]) -> list[_Sources]:
        arrays = [_Stored(self.size_of(v.aval), self.clock, self.clock) for v in variables]
        self.stored += arrays
        return [frozenset([array]) for array in arrays]

    def _apply(self, equation: Any, inputs: list[_Sources], trips: int) -> list[_Sources]:
        name, inner = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
        if name in _CALLS:
            return self.walk(inner[0], inputs, trips)
        sources = frozenset().union(*inputs)
        if name in ("scan", "while", "cond"):
            results = self._store(equation.outvars)
            body = max(inner, key=lambda branch: len(branch.eqns))
            slices = [frozenset([_Stored(self.size_of(v.aval), 0, 0)]) for v in body.invars]
            outputs = self.walk(body, slices, trips * equation.params.get("length", 1))
            self.use(sources.union(*results, *outputs))
            return results
        work = self.work["kernel" if name == "pallas_call" else "xla"]
        repeats = trips * (math.prod(equation.params["grid_mapping"].grid) if name == "pallas_call" else 1)
        self._add_arithmetic(equation, work, repeats)
        written = sum(self.size_of(v.aval) for v in equation.outvars)
        if _changes_layout(equation):
            work["changes of layout"] += trips * 2 * written
        is_heavy = name in (*_PRODUCTS, "pallas_call")
        if not is_heavy and written >= sum(array.size for array in sources):
            return [sources] * len(equation.outvars)
        read = self.use(sources)
        work["memory traffic"] += trips * (written + (written if name in _READS_A_PART else read))
        return self._store(equation.outvars)

    def _add_arithmetic(self, equation: Any, work: Work, repeats: int) -> None:
        name = equation.primitive.name
        if name in _PRODUCTS:
            work[_PRODUCTS[name]] += repeats * self._padded_flops(equation)
        elif inner := list(core.jaxprs_in_params(equation.params)):
            for child in inner[0].eqns:
                self._add_arithmetic(child, work, repeats * equation.params.get("length", 1))
        elif name not in _NO_ARITHMETIC:
            operands = equation.invars if name.startswith("reduce") else equation.outvars
            elements = max((math.prod(v.aval.shape) for v in operands), default=0)
            work["other arithmetic"] += repeats * elements * _OPERATIONS.get(name, 1)

    def _padded_flops(self, equation: Any) -> float:
        """The longest of the three sides streams through the unit. The other two fill it."""
        left, right = (v.aval.shape for v in equation.invars)
        macs, numbers = macs_of(equation), equation.params["dimension_numbers"]
        if not macs:
            return 0.0
        inner = macs // equation.outvars[0].aval.size
        if equation.primitive.name == "dot_general":
            batch = math.prod(left[axis] for axis in numbers[1][0])
            columns = math.prod(right) // (batch * inner)
        else:
            batch, columns = 1, right[numbers.rhs_spec[0]]
        *held, streamed = sorted((macs // (batch * inner * columns), inner, columns))
        return 2.0 * batch * streamed * math.prod(-(-side // self.unit) * self.unit for side in held)


# A step's cycles for each cycle that its work would take at the chip's peak. Different kinds overlap, and
# the counts leave out padding in memory. `python -m benchmarks.rough_plan` fits these and the two factors.
SHARES = {
    "matmuls": 0.89,
    "convolutions": 3.7,
    "other arithmetic": 0.29,
    "memory traffic": 0.17,
    "changes of layout": 4.36,
}
COLLECTIVE_FACTOR = 1.12
ACTIVATION_FACTOR = 1.01
_VECTOR_LANES = 8 * 128


def mesh_of(spec: sharding.MeshSpec, target: Slice) -> Any:
    return AbstractMesh(spec.shape(target.num_devices), MESH_AXES)


class _Device:
    """Adds up what one of the slice's devices computes and sends."""

    def __init__(self, jaxpr: Any, params: Any, mesh: Any, target: Slice) -> None:
        self.mesh, self.target, self.tensor = mesh, target, mesh.shape["tensor"]
        shapes = {leaf.shape for leaf in jax.tree.leaves(params) if leaf.ndim > 1}

        def size_of(aval: Any) -> float:
            # FSDP shards the float32 weights and their summed gradients. The cast copies are gathered whole.
            is_sharded = aval.shape in shapes and aval.dtype == jnp.float32
            return array_bytes(aval) / (mesh.shape["fsdp"] if is_sharded else 1)

        self.counted = count_work(jaxpr.jaxpr, target.tpu.matrix_unit, size_of)
        self.transfers: list[Charge] = []

    def work(self, amounts: Work) -> None:
        """Adds work that the tensor axis does not share, as it does all that was traced."""
        for kind, amount in amounts.items():
            self.counted.work["xla"][kind] += self.tensor * amount

    def send(self, kind: str, held: float, group: int, times: int = 1) -> None:
        if (sent := cost.collective(kind, held, group, self.target).times(times)).bytes_sent:
            self.transfers.append(dataclasses.replace(sent, cycles=COLLECTIVE_FACTOR * sent.cycles))

    def gather(self, weights: float, times: int = 1) -> None:
        fsdp = self.mesh.shape["fsdp"]
        self.send("all-gather", weights / self.tensor / fsdp, fsdp, times)

    def join_halves(self, model: Any, image_size: Any, images: float, train: bool = False) -> None:
        """Under tensor parallelism, each half of a block ends by summing its tokens over the devices."""
        if model.is_transformer:
            patches = math.prod(model.grid(image_size))
            tokens = (model.kept_patches(patches) if train else patches) + model.prefix_tokens
            self.send("all-reduce", 4 * images * tokens * model.width, self.tensor, 2 * model.depth)

    def estimate(self, inputs: Memory, images: int) -> Estimate:
        tpu = self.target.tpu
        # The residual stream, about a fifth of what a block keeps, is whole on each device.
        activations = ACTIVATION_FACTOR * self.counted.peak_bytes * (0.2 + 0.8 / self.tensor)
        used = dataclasses.replace(inputs, activations=round(activations))
        per_cycle = {
            **dict.fromkeys(_PRODUCTS.values(), tpu.flops_per_cycle),
            "other arithmetic": _VECTOR_LANES * tpu.cores,
            **dict.fromkeys(("memory traffic", "changes of layout"), tpu.hbm_bytes_per_second / tpu.clock_hz),
        }
        charges = [
            Charge(kind, resource, SHARES[resource] * amount / per_cycle[resource] / self.tensor)
            for kind, done in self.counted.work.items()
            for resource, amount in done.items()
            if amount
        ]
        fits = used.total <= tpu.hbm_bytes
        return Estimate(self.target, images, used, Cost(charges + self.transfers, []) if fits else None)


def estimate_step(step: Step, spec: sharding.MeshSpec, target: Slice) -> Estimate:
    """`step` is on one device, and is traced for the rows that one of the slice's devices would get."""
    learner, objective, task, mesh = step.learner, step.objective, step.objective.task, mesh_of(spec, target)
    data, fsdp, tensor = mesh.axis_sizes
    state, rows = _plain(learner.abstract_state), learner.batch_size // (data * fsdp)
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), step.abstract_batch)
    shardings = sharding.state_shardings(mesh, state, spec.shard_optimizer, learner.tensor_axes)
    placed = jax.tree.map(lambda x, where: x.update(sharding=where), state, shardings)
    inputs = dataclasses.replace(memory.held_by(placed, ()), batch=_bytes(batch))
    jaxpr, (*_, gradients) = jax.make_jaxpr(step.gradients, return_shape=True)(state, batch)
    device = _Device(jaxpr, state.params, mesh, target)
    # The update reads each gradient, and reads and writes the state.
    device.work({"memory traffic": inputs.parameters + 2 * inputs.state})

    narrowing = jnp.dtype(task.execution.dtype).itemsize / 4  # Weights and gradients travel in that dtype.
    passes = 2 + any(not each.trains for each in objective.passes)  # A teacher has its own.
    device.gather(narrowing * _bytes(state.params), passes * task.microbatches)
    trained = _bytes(gradients) / tensor
    device.send("reduce-scatter", narrowing * trained, fsdp, task.microbatches)
    device.send("all-reduce", narrowing * trained / fsdp, data, task.microbatches)
    if spec.shard_optimizer:
        if learner.newton_schulz_steps:  # Those updates come back whole.
            trained -= 4 * sum(map(math.prod, learner.hidden_matrices.values())) / tensor
        device.send("all-gather", trained / (data * fsdp), data)
    images = rows * (objective.forward_passes + len(objective.views))
    device.join_halves(task.model, task.preprocessing.size, images * narrowing, train=True)
    if learner.newton_schulz_steps:
        _add_orthogonalising(device, learner, spec.shard_optimizer)
    return device.estimate(inputs, learner.batch_size)


def _add_orthogonalising(device: _Device, learner: Learner, is_scattered: bool) -> None:
    """One device's share of Muon's iteration, and what is sent for it."""
    mesh, dtype = device.mesh, orthogonalising.working_dtype(learner.objective.task.execution)
    iterate = functools.partial(orthogonalising.newton_schulz, steps=learner.newton_schulz_steps)
    for shape, names in orthogonalising.stacks(learner.hidden_matrices).items():
        share = orthogonalising.share_of(len(names), mesh)
        held = jax.ShapeDtypeStruct((share.matrices, *shape), dtype)
        device.work(
            count_work(jax.make_jaxpr(iterate)(held).jaxpr, device.target.tpu.matrix_unit).work["xla"]
        )
        device.send("all-to-all", _bytes(held), mesh.size // mesh.shape["data"], times=2)
        device.send("all-gather", _bytes(held), share.ways)
        if is_scattered:  # The momentum is gathered first.
            device.send(
                "all-gather", _bytes(held) / share.matrices * len(names) / mesh.size, mesh.shape["data"]
            )


def estimate_forward(
    function: Any, variables: Any, images: Any, model: Any, dtype: str, mesh: Any, target: Slice
) -> Estimate:
    """`variables` and `images` are abstract arrays with their shardings on `mesh`."""
    share = jax.ShapeDtypeStruct(images.sharding.shard_shape(images.shape), images.dtype)
    device = _Device(jax.make_jaxpr(function)(_plain(variables), share), variables, mesh, target)
    narrowing = jnp.dtype(dtype).itemsize / 4
    device.gather(narrowing * _bytes(variables))
    device.join_halves(model, images.shape[1:3], len(share) * narrowing)
    return device.estimate(Memory(memory.shard_bytes(variables), batch=_bytes(share)), len(images))


def _plain(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def _bytes(tree: Any) -> int:
    return int(sum(map(array_bytes, jax.tree.leaves(tree))))
