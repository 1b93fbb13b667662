"""Google's ViT .npz files: the original and AugReg releases, hybrids, and big_vision's."""

from vit_jax.data.specs import Preprocessing
from vit_jax.models import ModelSpec
from vit_jax.weights import epsilons, layout, position_tables
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files.tensors import Shape, Tensors
from vit_jax.weights.formats import npz
from vit_jax.weights.layout import FLAX_LEAVES, Layout, inexpressible, nested
from vit_jax.weights.position_tables import Size

_TABLES = ("Transformer/posembed_input/pos_embedding", "pos_embedding", "Transformer/pos_embedding")
# Before Linen, Flax numbered a module's layers in one sequence; the released files are of that age.
_RELEASED = ("MultiHeadDotProductAttention_1", "LayerNorm_2", "MlpBlock_3")
_LINEN = ("MultiHeadDotProductAttention_0", "LayerNorm_1", "MlpBlock_0")
_BLOCK = "Transformer/encoderblock_"
_POOL = {
    "probe": "probe",
    **{f"attention/{name}": f"{_LINEN[0]}/{name}" for name in (*layout.QKV, "out")},
    "mlp_norm": "LayerNorm_0",
    "mlp/hidden": "MlpBlock_0/Dense_0",
    "mlp/out": "MlpBlock_0/Dense_1",
}
_UNIT = {
    **{f"conv{i}": f"conv{i}" for i in (1, 2, 3)},
    **{f"norm{i}": f"gn{i}" for i in (1, 2, 3)},
    "shortcut_conv": "conv_proj",
    "shortcut_norm": "gn_proj",
}


def _layout(names: tuple[str, str, str], table: str, num_heads: int) -> Layout:
    attention, mlp_norm, mlp = names
    block = {
        "attention_norm": "LayerNorm_0",
        **{f"attention/{name}": f"{attention}/{name}" for name in ("query", "key", "value", "out")},
        "mlp_norm": mlp_norm,
        "mlp/hidden": f"{mlp}/Dense_0",
        "mlp/out": f"{mlp}/Dense_1",
    }
    modules = {
        "stem/root_conv": "conv_root",
        "stem/root_norm": "gn_root",
        **nested("stem/stage_{}/unit_{}/", "block{}/unit{}/", _UNIT),
        "patch_embedding": "embedding",
        "class_token": "cls",
        "position": table,
        **nested("block_{}/", _BLOCK + "{}/", block),
        "final_norm": "Transformer/encoder_norm",
        **nested("attention_pool/", "MAPHead_0/", _POOL),
        "pre_logits": "pre_logits",
        "head": "head",
    }

    def reshape(name: str, shape: Shape) -> Shape:
        module, leaf = f"/{name}".split("/")[-2:]
        if module in ("query", "key", "value"):
            return (*shape[:-1], num_heads, shape[-1] // num_heads)
        if (module, leaf) == ("out", "kernel"):
            return num_heads, shape[0] // num_heads, shape[1]
        return (1, 1, 1, *shape) if module.startswith("gn") else shape

    return Layout(modules, FLAX_LEAVES, first=(1, 1), reshape=reshape)


def read(tensors: Tensors, num_heads: int | None, size: Size | None = None) -> Weights:
    noted = npz.take_note(tensors)
    _unstack(tensors)
    names = _RELEASED if tensors.under(f"{_BLOCK}0/{_RELEASED[0]}/").arrays else _LINEN
    table = tensors.first_of(_TABLES)
    layout.check_not_naflex(tensors, "embedding/kernel")
    patch_size, _, channels, width = tensors.shape("embedding/kernel", 4)
    stated = tensors.shape(f"{_BLOCK}0/{names[0]}/query/kernel", 3)[1]
    spec = ModelSpec(
        width=width,
        depth=tensors.count(_BLOCK + r"(\d+)/"),
        mlp_dim=tensors.shape(f"{_BLOCK}0/{names[2]}/Dense_0/kernel", 2)[1],
        num_heads=layout.attention_heads(tensors.origin, stated, num_heads, width),
        patch_size=patch_size,
        pool="token" if "cls" in tensors else "attention" if "MAPHead_0/probe" in tensors else "mean",
        # Only big_vision leaves the table out, for its fixed one.
        position="learned" if table or names == _RELEASED else "sincos_big_vision",
        pre_logits=npz.outputs(tensors, "pre_logits/kernel", 2),
    )
    if "conv_root/kernel" in tensors:
        *_, channels, root = tensors.shape("conv_root/kernel", 4)
        units = layout.unit_counts(tensors, "block{}/unit{}/", first=(1, 1))
        spec = spec.replace(hybrid=True, units=units, width_factor=root / 64)

    if noted:
        spec, preprocessing = noted.spec.replace(position="learned", position_grid=()), noted.preprocessing
        spec = spec.replace(**epsilons.of_convolutions(ModelSpec())) if spec.hybrid else spec
    else:
        preprocessing = Preprocessing(channels=channels)
        # big_vision evaluates on a crop, except SigLIP.
        if names == _LINEN and table != _TABLES[0] and spec.pool != "attention":
            preprocessing = Preprocessing(preprocessing.size, channels, "short_side", 0.875, "area")
    plan, num_classes = (
        _layout(names, table or _TABLES[0], spec.num_heads),
        npz.outputs(tensors, "head/kernel", 2),
    )
    weights = plan.read(tensors, spec, preprocessing, num_classes, size_is_stated=bool(noted), size=size)
    return npz.finish(position_tables.as_noted(weights, noted.spec) if noted else weights, noted)


def _unstack(tensors: Tensors) -> None:
    """A scanned big_vision model has one block, with a leading depth axis."""
    for name, stacked in tensors.under("Transformer/encoderblock/").arrays.items():
        tensors.arrays |= {f"{_BLOCK}{i}/{name}": layer for i, layer in enumerate(stacked)}
    tensors.discard("Transformer/encoderblock/.*")


def check(weights: Weights) -> None:
    spec, theirs = weights.spec, ModelSpec()
    layout.check_plain("npz", spec)
    if not spec.is_transformer:
        raise inexpressible("npz", "a BatchNorm ResNet")
    if spec.position == "rotary":
        raise inexpressible("npz", "rotary positions")
    if spec.pool not in ("token", "mean", "attention"):
        raise inexpressible("npz", f"model.pool={spec.pool}")
    if spec.final_norm == "none" or (spec.final_norm == "after_pool" and spec.pool != "token"):
        raise inexpressible("npz", f"final_norm={spec.final_norm}")
    if spec.hybrid and spec.groups != theirs.groups:
        raise inexpressible("npz", f"a stem with {spec.groups} GroupNorm groups")
    if own := [key for key in ("gelu", "norm_eps") if getattr(spec, key) != getattr(theirs, key)]:
        what = " and ".join(f"model.{key}={getattr(spec, key)}" for key in own)
        cure = "".join(f"#{key}={getattr(theirs, key)}" for key in own)
        raise inexpressible(
            "npz", f"{what}. To accept slightly different outputs, add {cure} to the location"
        )


def write(weights: Weights) -> bytes:
    """In the released files' names, or in big_vision's for attention pooling. timm reads both."""
    check(weights)
    spec, theirs = weights.spec, ModelSpec()
    converted = epsilons.convert(position_tables.on_image_grid(weights), epsilons.of_convolutions(theirs))
    names, table = (_LINEN, _TABLES[1]) if spec.pool == "attention" else (_RELEASED, _TABLES[0])
    return npz.pack(_layout(names, table, spec.num_heads).write(converted), weights)
