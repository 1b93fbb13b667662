"""The one batched forward pass, under evaluation, `fit`, `predict` and `embed`. It works on any mesh."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from vit_jax import data, limits
from vit_jax.data import fields
from vit_jax.data.augment import on_device
from vit_jax.data.specs import Preprocessing
from vit_jax.models import Classifier, Execution, hoisting
from vit_jax.training import capacity, feeding, sharding

Rows = dict[str, np.ndarray]
Function = Callable[..., dict[str, Any]]


def no_tick() -> None:
    pass


class Program:
    """A jitted `function(variables, batch)`. It rounds the weights once, for as long as it gets the same."""

    def __init__(self, function: Callable[[Any, Any], Any], cure: str, **options: Any) -> None:
        self._whole, self._cure, self._options = jax.jit(function, **options), cure, options
        self._parts: dict[Any, tuple[Any, Any]] = {}
        self._weights: list[Any] = []
        self._prepared: dict[Any, Any] = {}

    def __call__(self, variables: Any, batch: Any) -> Any:
        weights, shapes = jax.tree.leaves(variables), tuple(x.shape for x in jax.tree.leaves(batch))
        if shapes not in self._parts:
            parts = hoisting.split(self._whole.trace(variables, batch))
            finish = jax.jit(parts.finish, **self._options) if parts else self._whole
            self._parts[shapes] = parts and jax.jit(parts.prepare), capacity.checked(finish, self._cure)
        prepare, finish = self._parts[shapes]
        if not prepare:
            return finish(variables, batch)
        if list(map(id, weights)) != list(map(id, self._weights)) or shapes not in self._prepared:
            self._weights, self._prepared = weights, {shapes: prepare(variables)}
        return finish((variables, self._prepared[shapes]), batch)

    def forget_weights(self) -> None:
        self._weights, self._prepared = [], {}


class Forward:
    """Compiles `function(variables, pixels, labels) -> {name: [batch, ...]}` once, for all batches of a size.

    The pixels are normalised. `cure` is what to tell a user whose CPU has no memory for a batch. The function
    also gets a dict of the fields in `names`, if there are any.
    """

    def __init__(
        self,
        function: Function,
        preprocessing: Preprocessing,
        mesh: Mesh,
        batch_size: int,
        cure: str = limits.SMALLER_BATCH,
        names: Sequence[str] = (),
    ) -> None:
        def run(variables: Any, batch: Any) -> dict[str, Any]:
            pixels, values = on_device.normalise(batch["image"], preprocessing), batch.get("fields", {})
            outputs = function(variables, pixels, batch["label"], *[values] * bool(names))
            numbers = fields.as_rows({name: x for name, x in values.items() if name != fields.MASK})
            return {**outputs, **numbers, **{name: batch[name] for name in ("label", "index", "mask")}}

        self._run = Program(run, cure, out_shardings=sharding.replicated(mesh))
        self._preprocessing, self._mesh, self._names = preprocessing, mesh, names
        shards = sharding.batch_shards(mesh)
        self.batch_size = -(-batch_size // shards) * shards

    def on_images(self, variables: Any, images: Sequence[np.ndarray]) -> Rows:
        """For up to a batch of prepared uint8 images with no labels, on a mesh of this host's own devices."""
        pixels, index = np.zeros((self.batch_size, *images[0].shape), np.uint8), np.arange(self.batch_size)
        pixels[: len(images)] = images
        batch = {
            "image": pixels,
            "label": np.full_like(index, -1),
            "index": index,
            "mask": index < len(images),
        }
        return _unpad(self._run(variables, jax.device_put(batch, sharding.batch_sharding(self._mesh))))

    def batches(self, split: data.Split) -> Generator[Any, None, None]:
        """The split on the devices. Keep a small one in a list to score it often."""
        share = feeding.host_share(self._mesh)
        names = [name for name in split.store.fields if name != fields.MASK or name in self._names]
        rows = data.eval_batches(split, self._preprocessing, batch_size=self.batch_size, names=names, **share)
        with contextlib.closing(feeding.prefetch(iter(rows), self._mesh)) as on_devices:
            yield from on_devices

    def stream(self, variables: Any, batches: Any, tick: Callable[[], None] = no_tick) -> Iterator[Rows]:
        """Each batch's results, "label", "index" and numeric fields, unpadded. Every host gets all."""
        previous = None
        for batch in batches:
            tick()
            current = self._run(variables, batch)
            if previous is not None:  # One behind, so the devices work while the host reads.
                yield _unpad(previous)
            previous = current
        self._run.forget_weights()  # Training needs the memory back.
        if previous is not None:
            yield _unpad(previous)

    def __call__(self, variables: Any, split: data.Split, tick: Callable[[], None] = no_tick) -> Rows:
        with self.streaming(variables, split, tick) as parts:
            return collect(parts)

    @contextlib.contextmanager
    def streaming(
        self, variables: Any, split: data.Split, tick: Callable[[], None] = no_tick
    ) -> Iterator[Iterator[Rows]]:
        """`stream` over a whole split, for results that are too large to collect."""
        with contextlib.closing(self.batches(split)) as batches:
            yield self.stream(variables, batches, tick)


def collect(parts: Iterator[Rows]) -> Rows:
    """In the split's order, so that sums do not depend on the batch size or the hosts."""
    rows = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    order = np.argsort(rows["index"], kind="stable")
    return {name: array[order] for name, array in rows.items()}


def _unpad(outputs: dict[str, Any]) -> Rows:
    rows = jax.device_get(outputs)
    real = rows.pop("mask").astype(bool)
    return {name: array[real] for name, array in rows.items()}


def feature_function(model: Classifier, layer: str = "pooled") -> Function:
    """Gives "features": the backbone's ("pooled"), the head's input ("pre_logits") or any named layer's."""

    def features(variables: Any, pixels: jax.Array, labels: jax.Array) -> dict[str, Any]:
        if layer in ("pooled", "pre_logits"):  # These need only the last block's class token.
            return {"features": model.apply(variables, pixels, method="features")[layer == "pre_logits"]}
        if layer == "grid" and model.per_patch:
            return {"features": model.apply(variables, pixels, method="patches")}
        outputs: Any = model.apply(variables, pixels, layer, method="outputs")
        return {"features": outputs[layer].astype(jnp.float32)}

    return features


def precisely(execution: Execution, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with float32 matmuls that an accelerator does not round."""

    def precise(*arguments: Any) -> Any:
        with execution.as_precise_as_named():
            return function(*arguments)

    return precise
