"""Where a foreign format keeps each of our parameters. One table serves both directions."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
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
QKV_LAYERS = tuple(f"attention/{name}" for name in QKV)
_NUMBERED = re.compile(r"(block|stage|unit)_(\d+)")
_PART = re.compile(r"\[(\d)/(\d)\]")
# Other libraries keep a token as a batch of one sequence.
_TOKEN_AXES = {"class_token": (1, 1), "distillation_token": (1, 1), "probe": (1, 1), "registers": (1,)}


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
    # [1/3] in their name is the second third of a fused layer. A name that ends in _ takes no dot after it.
    modules: Mapping[str, str]
    leaves: Mapping[str, str] = dataclasses.field(default_factory=lambda: TORCH_LEAVES)
    first: tuple[int, int] = (0, 0)  # The numbers of their first stage and unit.
    # Their shape of a tensor, from its name and its shape after any transposition.
    reshape: Callable[[str, Shape], Shape] = lambda name, shape: shape
    token_row: bool = False  # Their position table always has a row for the class token.

    def name(self, path: str) -> str:
        """Their name for a parameter."""
        starts = {"block": 0, "stage": self.first[0], "unit": self.first[1]}
        numbers = [int(n) + starts[kind] for kind, n in _NUMBERED.findall(path)]
        if (pattern := _NUMBERED.sub(r"\1_{}", path.removeprefix("backbone/"))) in self.modules:
            return self.modules[pattern].format(*numbers)
        module, _, leaf = pattern.rpartition("/")
        name = self.modules[module].format(*numbers)
        return name + self.leaves[leaf][name.endswith("_") :]

    def tensor(self, path: str) -> str:
        """The name of their tensor that holds a parameter, alone or fused with others."""
        return part_of(self.name(path))[0]

    def outputs(self, tensors: Tensors, module: str) -> int:
        """The width of a linear layer in PyTorch's tensors."""
        whole, _, count = part_of(self.name(f"{module}/kernel"))
        return tensors.shape(whole, 2)[0] // count

    def _place(self, path: str, shape: Shape) -> tuple[str, Shape, Shape]:
        """A parameter's foreign name, the order of its axes there, and its shape there."""
        name, leaf, axes = self.name(path), path.rpartition("/")[2], tuple(range(len(shape)))
        if leaf == "kernel" and self.leaves[leaf] == ".weight":
            axes = (3, 2, 0, 1) if len(shape) == 4 else (1, 0)
        return name, axes, self.reshape(name, (*_TOKEN_AXES.get(leaf, ()), *(shape[axis] for axis in axes)))

    def read(
        self,
        tensors: Tensors,
        spec: ModelSpec,
        preprocessing: Preprocessing,
        num_classes: int,
        *,
        size_is_stated: bool = True,
        size: position_tables.Size | None = None,
        zeros: Collection[str] = (),
    ) -> Weights:
        """Takes every tensor. A table that proves to be a fixed one changes `spec.position`.

        Unless the file states the image size, it comes from the position table and the user's `size`.
        `zeros` names the biases that the file's model does without, such as "attention/query/bias".
        """
        has_table = spec.is_transformer and spec.position == "learned"
        bare = spec.replace(position="none") if spec.is_transformer else spec
        shapes = flatten(variable_shapes(bare, preprocessing, num_classes))
        tables = [self.modules["position"]] if has_table else []
        variables = unflatten(self.take(tensors, shapes, zeros, tables))
        for table in tables:
            stated = preprocessing.size if size_is_stated else None
            found = position_tables.image_size(tensors, table, spec, stated, size, self.token_row)
            preprocessing = dataclasses.replace(preprocessing, size=found)
        weights = Weights(spec, variables["params"], preprocessing, variables.get("batch_stats", {}))
        return position_tables.take_table(tensors, tables[0], weights) if tables else weights

    def take(
        self,
        tensors: Tensors,
        shapes: Mapping[str, Any],
        zeros: Collection[str] = (),
        others: Collection[str] = (),
    ) -> dict[str, np.ndarray]:
        """The parameters with these paths and shapes. Only the tensors in `others` may be left over."""
        flat = {path: np.zeros(x.shape, np.float32) for path, x in shapes.items() if _is_among(path, zeros)}
        places = {
            path: self._place(path.partition("/")[2], leaf.shape)
            for path, leaf in shapes.items()
            if path not in flat
        }
        tensors.check_only([*(part_of(name)[0] for name, _, _ in places.values()), *others])
        parts: dict[str, list[np.ndarray]] = {}
        for path, (name, axes, shape) in places.items():
            whole, index, count = part_of(name)
            if whole not in parts:
                parts[whole] = np.split(tensors.take(whole, (count * shape[0], *shape[1:])), count)
            array = parts[whole][index].reshape([shapes[path].shape[axis] for axis in axes])
            flat[path] = np.ascontiguousarray(array.transpose(np.argsort(axes)))
            if count == 1:
                del parts[whole]  # Otherwise the model would be in memory twice.
        return flat

    def write(self, weights: Weights) -> dict[str, np.ndarray]:
        parts: dict[str, dict[int, np.ndarray]] = {}
        for path, leaf in {**flatten(weights.params), **flatten(weights.batch_stats)}.items():
            if not path.startswith("backbone/position/"):
                name, axes, shape = self._place(path, leaf.shape)
                whole, index, _ = part_of(name)
                parts.setdefault(whole, {})[index] = np.asarray(leaf).transpose(axes).reshape(shape)
        if weights.spec.is_transformer and weights.spec.position != "rotary":
            name, table = self.modules["position"], position_tables.as_table(weights)[None]
            parts[name] = {0: table.reshape(self.reshape(name, table.shape))}
        return {
            name: np.ascontiguousarray(
                np.concatenate([x[i] for i in sorted(x)]) if len(x) > 1 else x[0], np.float32
            )
            for name, x in parts.items()
        }


def part_of(name: str) -> tuple[str, int, int]:
    """The whole tensor's name, the part's index, and the number of parts."""
    match = _PART.search(name)
    return (_PART.sub("", name), int(match[1]), int(match[2])) if match else (name, 0, 1)


def _is_among(path: str, endings: Collection[str]) -> bool:
    return any(path.endswith(f"/{ending}") for ending in endings)


def nested(ours: str, theirs: str, inner: Mapping[str, str]) -> dict[str, str]:
    """Rows of a layout that share a prefix on each side."""
    return {ours + name: theirs + foreign for name, foreign in inner.items()}


def fused(ours: Collection[str], theirs: str) -> dict[str, str]:
    """Rows for layers whose outputs they keep in one, in this order."""
    stem, joint = theirs.removesuffix("_"), "_" * theirs.endswith("_")
    return {name: f"{stem}[{index}/{len(ours)}]{joint}" for index, name in enumerate(ours)}


def attention_heads(origin: str, stated: int | None, given: int | None, width: int) -> int:
    """The head count is in no PyTorch tensor, and a wrong one still loads and gives wrong answers."""
    if stated and given is not None and stated != given:
        raise UserError(f"{origin} has {stated} attention heads, not {given}; leave num_heads out.")
    if (heads := stated or given) is None:
        usual = f" Width {width} usually has {width // 64}." if width % 64 == 0 and width <= 1024 else ""
        if width == 384:
            usual += " MoCo v3's has 12."
        raise UserError(
            f"{origin} does not say how many attention heads it has. Give --num_heads, or add"
            f" #num_heads=N to its location, or keep the model's config.json beside it.{usual}"
        )
    if heads < 1 or width % heads:
        raise UserError(f"{origin} has width {width}, which {heads} attention heads do not divide.")
    return heads


def naflex(origin: str) -> UserError:
    return UserError(
        f"{origin} is a NaFlex model, which gives each image its own patch grid. vit-jax reads SigLIP 2 at a"
        " fixed resolution, such as hf:google/siglip2-base-patch16-224."
    )


def check_not_naflex(tensors: Tensors, patch_kernel: str) -> None:
    """NaFlex embeds patches with a linear layer, where the others have a convolution."""
    if patch_kernel in tensors and tensors.arrays[patch_kernel].ndim == 2:
        raise naflex(tensors.origin)


def unit_counts(tensors: Tensors, pattern: str, first: tuple[int, int] = (0, 0)) -> tuple[int, ...]:
    """Units in each stage. `pattern` matches the start of a unit's tensors, with {} for both numbers."""
    stages = tensors.count(pattern.format(r"(\d+)", r"\d+"), first[0])
    return tuple(tensors.count(pattern.format(i + first[0], r"(\d+)"), first[1]) for i in range(stages))


# The keys that every format either writes or refuses. Any other must have its default.
_UNDERSTOOD = {
    *("family", "width", "depth", "mlp_dim", "num_heads", "patch_size", "hybrid", "pool", "final_norm"),
    *("position", "position_at", "mlp_norm", "gelu", "norm_eps", "units", "width_factor", "groups"),
    *("group_norm_eps", "conv_standardisation", "conv_eps", "zero_pad_pool"),
    # Every format takes a table that is interpolated already. The rest act only on rotary positions.
    *("position_grid", "position_resize", "rotary_base", "rotary_rescale"),
}

# What tells today's backbones from the paper's ViT.
OPTIONS = (
    *("distillation_token", "registers", "pre_norm", "swiglu", "layer_scale", "projection"),
    *("patch_bias", "key_bias", "class_position"),
)


class Inexpressible(UserError):
    """A format has no place for a part of the model."""

    def __init__(self, message: str, problem: str = "") -> None:
        super().__init__(message)
        self.problem = problem  # The message without its advice.


def inexpressible(format_name: str, what: str) -> UserError:
    problem = f"The {format_name} format cannot express {what}."
    return Inexpressible(f"{problem} --format=onnx takes every model.", problem)


def check_plain(format_name: str, spec: ModelSpec, also: Collection[str] = ()) -> None:
    """Refuses what none of the fixed layouts has a place for. The caller answers for the keys in `also`."""
    if spec.family not in ("vit", "bit", "resnet"):
        what = "axial attention" if spec.family.startswith("axial_") else f"the backbone {spec.family}"
        raise inexpressible(format_name, what)
    for key in sorted(set(spec.used_keys()) - {*_UNDERSTOOD, *also, *spec.keys_of(Role.RUN, Role.INIT)}):
        if not spec.is_default(key):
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
