"""transformers' tensor names, as it saves them and as it holds them in memory."""

from vit_jax.weights.layout import Layout, nested

_VIT_BLOCK = {
    "attention_norm": "layernorm_before",
    **{f"attention/{name}": f"attention.attention.{name}" for name in ("query", "key", "value")},
    "attention/out": "attention.output.dense",
    "mlp_norm": "layernorm_after",
    "mlp/hidden": "intermediate.dense",
    "mlp/out": "output.dense",
}
# transformers 5 renames a ViT's blocks as it loads them, and a state dict keeps those names.
_LOADED_VIT_BLOCK = {
    **_VIT_BLOCK,
    **{f"attention/{name}": f"attention.{name[0]}_proj" for name in ("query", "key", "value", "out")},
    "mlp/hidden": "mlp.fc1",
    "mlp/out": "mlp.fc2",
}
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
    "vit": {
        "patch_embedding": "embeddings.patch_embeddings.projection",
        "class_token": "embeddings.cls_token",
        "position": "embeddings.position_embeddings",
        **nested("block_{}/", "encoder.layer.{}.", _VIT_BLOCK),
        "final_norm": "layernorm",
        "pre_logits": "pooler.dense",
    },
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


def of(family: str, prefix: str, as_loaded: bool = False) -> Layout:
    head = "classifier" if family == "vit" else "classifier.1"
    modules = _MODULES[family] | (nested("block_{}/", "layers.{}.", _LOADED_VIT_BLOCK) if as_loaded else {})
    return Layout({**nested("", prefix, modules), "head": head}, token_row=True)
