"""Where a foreign format keeps each of our parameters. One table serves both directions."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from vit_jax.data.specs import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models import Classifier, ModelSpec, Role
from vit_jax.weights import position_tables
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files.tensors import Shape, Tensors

TORCH_LEAVES = {
    "kernel": ".weight",
    "scale": ".weight",
    "bias": ".bias",
    "mean": ".running_mean",
    "var": ".running_var",
}
FLAX_LEAVES = {leaf: f"/{leaf}" for leaf in TORCH_LEAVES}
QKV = ("query", "key", "value")
_NUMBERED = re.compile(r"(block|stage|unit)_(\d+)")


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    return traverse_util.flatten_dict(dict(tree), sep="/")


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    return traverse_util.unflatten_dict(dict(flat), sep="/")


def variable_shapes(spec: ModelSpec, preprocessing: Preprocessing, num_classes: int) -> Mapping[str, Any]:
    pixels = jax.ShapeDtypeStruct((1, *preprocessing.size, preprocessing.channels), np.float32)
    return jax.eval_shape(lambda x: Classifier(spec, num_classes).init(jax.random.key(0), x), pixels)


@dataclasses.dataclass(frozen=True)
class Layout:
    # Our module's path, without "backbone/", to theirs; or a single tensor's. Each {} is a layer's number.
    modules: Mapping[str, str]
    leaves: Mapping[str, str] = dataclasses.field(default_factory=lambda: TORCH_LEAVES)
    first: tuple[int, int] = (0, 0)  # The numbers of their first stage and unit.
    # Their shape of a tensor, from its name and its shape after any transposition.
    reshape: Callable[[str, Shape], Shape] = lambda name, shape: shape
    token_row: bool = False  # Their position table always has a row for the class token.

    def _place(self, path: str, shape: Shape) -> tuple[str, Shape, Shape]:
        """A parameter's foreign name, the order of its axes there, and its shape there."""
        path = path.removeprefix("backbone/")
        axes = tuple(range(len(shape)))
        if path in self.modules:
            return self.modules[path], axes, (1, 1, *shape) if path == "class_token" else shape
        module, _, leaf = path.rpartition("/")
        starts = {"block": 0, "stage": self.first[0], "unit": self.first[1]}
        numbers = [int(n) + starts[kind] for kind, n in _NUMBERED.findall(module)]
        name = self.modules[_NUMBERED.sub(r"\1_{}", module)].format(*numbers) + self.leaves[leaf]
        if leaf == "kernel" and self.leaves[leaf] == ".weight":
            axes = (3, 2, 0, 1) if len(shape) == 4 else (1, 0)
        return name, axes, self.reshape(name, tuple(shape[axis] for axis in axes))

    def read(
        self,
        tensors: Tensors,
        spec: ModelSpec,
        preprocessing: Preprocessing,
        num_classes: int,
        *,
        size_is_stated: bool = True,
        size: position_tables.Size | None = None,
    ) -> Weights:
        """Takes every tensor. A table that proves to be a fixed one changes `spec.position`.

        Unless the file states the image size, it comes from the position table and the user's `size`.
        """
        bare = spec.replace(position="none") if spec.is_transformer else spec
        shapes = flatten(variable_shapes(bare, preprocessing, num_classes))
        places = {path: self._place(path.partition("/")[2], leaf.shape) for path, leaf in shapes.items()}
        tables = [self.modules["position"]] if spec.is_transformer and spec.position == "learned" else []
        tensors.check_only([*(name for name, _, _ in places.values()), *tables])
        flat = {}
        for path, (name, axes, shape) in places.items():
            array = tensors.take(name, shape).reshape([shapes[path].shape[axis] for axis in axes])
            flat[path] = np.ascontiguousarray(array.transpose(np.argsort(axes)))
        variables = unflatten(flat)
        for table in tables:
            stated = preprocessing.size if size_is_stated else None
            found = position_tables.image_size(tensors, table, spec, stated, size, self.token_row)
            preprocessing = dataclasses.replace(preprocessing, size=found)
        weights = Weights(spec, variables["params"], preprocessing, variables.get("batch_stats", {}))
        return position_tables.take_table(tensors, tables[0], weights) if tables else weights

    def write(self, weights: Weights) -> dict[str, np.ndarray]:
        arrays = {}
        for path, leaf in {**flatten(weights.params), **flatten(weights.batch_stats)}.items():
            if not path.startswith("backbone/position/"):
                name, axes, shape = self._place(path, leaf.shape)
                arrays[name] = np.asarray(leaf).transpose(axes).reshape(shape)
        if weights.spec.is_transformer:
            arrays[self.modules["position"]] = position_tables.as_table(weights)[None]
        return {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}


def nested(ours: str, theirs: str, inner: Mapping[str, str]) -> dict[str, str]:
    """Rows of a layout that share a prefix on each side."""
    return {ours + name: theirs + foreign for name, foreign in inner.items()}


def split_qkv(tensors: Tensors, fused: str, joint: str, width: int, has_bias: bool) -> None:
    """Makes `FUSED[query].weight` and so on from the thirds of one layer. `joint` comes before "weight"."""
    kernel = tensors.take(f"{fused}{joint}weight", (3 * width, width))
    bias = tensors.take(f"{fused}{joint}bias", (3 * width,)) if has_bias else np.zeros(3 * width, np.float32)
    for leaf, whole in {"weight": kernel, "bias": bias}.items():
        tensors.arrays |= {
            f"{fused}[{name}].{leaf}": x for name, x in zip(QKV, np.split(whole, 3), strict=True)
        }


def attention_heads(origin: str, stated: int | None, given: int | None, width: int) -> int:
    """The head count is in no PyTorch tensor, and a wrong one still loads and gives wrong answers."""
    if stated and given is not None and stated != given:
        raise UserError(f"{origin} has {stated} attention heads, not {given}; leave num_heads out.")
    if (heads := stated or given) is None:
        usual = f" Width {width} usually has {width // 64}." if width % 64 == 0 and width <= 1024 else ""
        if width == 384:
            usual += " MoCo v3's has 12."
        raise UserError(
            f"{origin} does not say how many attention heads it has. Give --num_heads (for init_from,"
            f" --config.model.num_heads), or keep the model's config.json beside it.{usual}"
        )
    if heads < 1 or width % heads:
        raise UserError(f"{origin} has width {width}, which {heads} attention heads do not divide.")
    return heads


def unit_counts(tensors: Tensors, pattern: str, first: tuple[int, int] = (0, 0)) -> tuple[int, ...]:
    """Units in each stage. `pattern` matches the start of a unit's tensors, with {} for both numbers."""
    stages = tensors.count(pattern.format(r"(\d+)", r"\d+"), first[0])
    return tuple(tensors.count(pattern.format(i + first[0], r"(\d+)"), first[1]) for i in range(stages))


# The keys that every format either writes or refuses. Any other must have its default.
_UNDERSTOOD = {
    *("family", "width", "depth", "mlp_dim", "num_heads", "patch_size", "hybrid", "pool", "final_norm"),
    *("position", "position_at", "mlp_norm", "gelu", "norm_eps", "units", "width_factor", "groups"),
    *("group_norm_eps", "conv_standardisation", "conv_eps", "zero_pad_pool"),
}


def inexpressible(format_name: str, what: str) -> UserError:
    return UserError(f"The {format_name} format cannot express {what}. --format=onnx takes every model.")


def check_plain(format_name: str, spec: ModelSpec) -> None:
    """Refuses what none of the fixed layouts has a place for."""
    if spec.family not in ("vit", "bit", "resnet"):
        what = "axial attention" if spec.family.startswith("axial_") else f"the backbone {spec.family}"
        raise inexpressible(format_name, what)
    for key in set(spec.used_keys()) - _UNDERSTOOD - set(spec.keys_of(Role.RUN, Role.INIT)):
        if getattr(spec, key) != getattr(ModelSpec, key):
            raise inexpressible(format_name, f"model.{key}={getattr(spec, key)}")
    if not spec.is_transformer:
        if spec.pre_logits:
            raise inexpressible(format_name, "a ResNet with a pre-logits layer")
        return
    if spec.position == "relative":
        raise inexpressible(format_name, "relative positions")
    if spec.position_at != "stem":
        raise inexpressible(format_name, "positions added in every layer")
    if spec.has_batch_norm:
        raise inexpressible(format_name, "a ViT with BatchNorm")
