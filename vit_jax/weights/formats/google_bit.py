"""The .npz files of Big Transfer (BiT)."""

from vit_jax.data.specs import Preprocessing
from vit_jax.models import ModelSpec
from vit_jax.weights import epsilons, layout
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files.tensors import Tensors
from vit_jax.weights.formats import npz
from vit_jax.weights.layout import Layout, nested

_ROOT, _HEAD = "resnet/root_block/standardized_conv2d", "resnet/head/conv2d"
_UNIT = {
    **{f"conv{i}": f"{letter}/standardized_conv2d" for i, letter in enumerate("abc", 1)},
    **{f"norm{i}": f"{letter}/group_norm" for i, letter in enumerate("abc", 1)},
    "shortcut_conv": "a/proj/standardized_conv2d",
}
_LAYOUT = Layout(
    {
        "root_conv": _ROOT,
        **nested("stage_{}/unit_{}/", "resnet/block{}/unit{:02d}/", _UNIT),
        "final_norm": "resnet/group_norm",
        "head": _HEAD,
        "head/bias": f"{_HEAD}/bias",
    },
    {"kernel": "/kernel", "scale": "/gamma", "bias": "/beta"},
    first=(1, 1),
    reshape=lambda name, shape: (1, 1, *shape) if name == f"{_HEAD}/kernel" else shape,
)


def read(tensors: Tensors) -> Weights:
    noted = npz.take_note(tensors)
    tensors.rename(r"standardized_conv2d_\d+", "standardized_conv2d")
    *_, channels, root = tensors.shape(f"{_ROOT}/kernel", 4)
    units = layout.unit_counts(tensors, "resnet/block{}/unit{}/", first=(1, 1))
    spec = ModelSpec("bit", units=units, width_factor=root / 64, zero_pad_pool=True)
    spec = (noted.spec if noted else spec).replace(**epsilons.BIT_CONVOLUTIONS)
    preprocessing = noted.preprocessing if noted else Preprocessing(channels=channels)
    num_classes = npz.outputs(tensors, f"{_HEAD}/kernel", 4)
    return npz.finish(_LAYOUT.read(tensors, spec, preprocessing, num_classes), noted)


def check(weights: Weights) -> None:
    layout.check_plain("npz", weights.spec)
    epsilons.check_torch_bit("npz", weights.spec)
    if weights.spec.groups != 32:
        raise layout.inexpressible("npz", f"a BiT with {weights.spec.groups} GroupNorm groups")


def write(weights: Weights) -> bytes:
    check(weights)
    arrays = _LAYOUT.write(epsilons.convert(weights, epsilons.BIT_CONVOLUTIONS))
    return npz.pack(arrays, weights)
