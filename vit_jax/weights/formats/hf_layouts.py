"""transformers' tensor names for BiT and ResNet. Those of its ViTs are in `vits/hf_families.py`."""

from vit_jax.weights.layout import Layout, nested

_BIT_UNIT = {
    **{f"{kind}{i}": f"{kind}{i}" for kind in ("conv", "norm") for i in (1, 2, 3)},
    "shortcut_conv": "downsample.conv",
}
_RESNET_UNIT = {
    **{f"conv{i + 1}": f"layer.{i}.convolution" for i in range(3)},
    **{f"norm{i + 1}": f"layer.{i}.normalization" for i in range(3)},
    "shortcut_conv": "shortcut.convolution",
    "shortcut_norm": "shortcut.normalization",
}
# A classifier keeps all but its head under the model type's name; a bare encoder has no prefix.
_MODULES = {
    "bit": {
        "root_conv": "embedder.convolution",
        **nested("stage_{}/unit_{}/", "encoder.stages.{}.layers.{}.", _BIT_UNIT),
        "final_norm": "norm",
    },
    "resnet": {
        "root_conv": "embedder.embedder.convolution",
        "root_norm": "embedder.embedder.normalization",
        **nested("stage_{}/unit_{}/", "encoder.stages.{}.layers.{}.", _RESNET_UNIT),
    },
}
FAMILIES = tuple(_MODULES)


def of(family: str, prefix: str) -> Layout:
    return Layout({**nested("", prefix, _MODULES[family]), "head": "classifier.1"})
