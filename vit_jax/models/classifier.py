"""A backbone with the paper's head: an optional tanh layer, then a zero-initialised linear one."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from vit_jax import limits
from vit_jax.errors import UserError, unknown
from vit_jax.measures import Units
from vit_jax.models.execution import Execution
from vit_jax.models.spec import ModelSpec, create_backbone, model_spec


class Classifier(nn.Module):
    spec: ModelSpec
    num_classes: int = 1000  # 0 has no head.
    execution: Execution = Execution()
    per_patch: bool = False  # Whether the head reads each patch, and gives [batch, rows, columns, classes].
    units: Units | None = None

    def __post_init__(self) -> None:
        limits.CLASSES.check("num_classes", self.num_classes)
        super().__post_init__()

    def setup(self) -> None:
        self.backbone = create_backbone(self.spec, self.execution)
        if self.spec.pre_logits:
            self.pre_logits = nn.Dense(self.spec.pre_logits)
        if self.num_classes:
            bias = nn.initializers.constant(self.spec.head_bias)
            self.head = nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros, bias_init=bias)

    def features(
        self, images: jax.Array, *, train: bool = False, keys: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """The backbone's pooled output, and what the head reads: the same if there is no tanh layer."""
        pooled = self.backbone(images, train=train, keys=keys).pooled
        return pooled, self.head_input(pooled)

    def outputs(
        self, images: jax.Array, *names: str, train: bool = False, keys: jax.Array | None = None
    ) -> dict[str, jax.Array]:
        """From one pass, by name: "pooled", "pre_logits", "grid", or any of the backbone's layers.

        A ViT's "block_3" gives [batch, tokens, width], class token first and before the final norm. "grid" is
        the [batch, rows, columns, width] patches after that norm.
        """

        def is_wanted(module: nn.Module, method: str) -> bool:
            return method == "__call__" and "/".join(module.path) in names

        backbone, variables = self.backbone.unbind()
        statistics = ["batch_stats"] if self.is_mutable_collection("batch_stats") else []
        options: dict[str, Any] = dict(
            capture_intermediates=is_wanted, mutable=["intermediates", *statistics]
        )
        features, kept = backbone.apply(variables, images, train=train, keys=keys, grid=True, **options)
        if kept.get("batch_stats"):
            self.put_variable("batch_stats", "backbone", kept["batch_stats"])
        found = {"pooled": features.pooled, "pre_logits": self.head_input(features.pooled)}
        found |= {} if features.grid is None else {"grid": features.grid}
        for path, calls in traverse_util.flatten_dict(kept.get("intermediates", {})).items():
            found["/".join(path[:-1])] = calls[-1]
        for name in set(names) - found.keys():
            _, height, width, channels = images.shape
            raise unknown(
                "layer", name, dict.fromkeys([*found, *backbone.layers_by_depth((height, width, channels))])
            )
        return {name: found[name] for name in names}

    def patches(self, images: jax.Array, *, train: bool = False, keys: jax.Array | None = None) -> jax.Array:
        """The float32 grid of features, which must cover the images."""
        if any(self.spec.unseen_edge((images.shape[1], images.shape[2]))):
            raise UserError(
                "A mask needs patches that cover its image. Make image_size a multiple of theirs."
            )
        if (grid := self.backbone(images, train=train, keys=keys, grid=True).grid) is None:
            raise UserError(f"The backbone {self.spec.family} gives no grid of features, which masks need.")
        return grid.astype(jnp.float32)

    def head_input(self, pooled: jax.Array) -> jax.Array:
        return jnp.tanh(self.pre_logits(pooled)) if self.spec.pre_logits else pooled

    def __call__(self, images: jax.Array, *, train: bool = False, keys: jax.Array | None = None) -> jax.Array:
        """Float32 logits, or the head's input if there is no head."""
        if self.per_patch:
            features = self.head_input(self.patches(images, train=train, keys=keys))
        else:
            _, features = self.features(images, train=train, keys=keys)
        if not self.num_classes:
            return features
        outputs = self.head(features)
        return (
            outputs * np.array(self.units.std, np.float32) + np.array(self.units.mean, np.float32)
            if self.units
            else outputs
        )


def create_model(
    name: str, num_classes: int = 1000, *, execution: Execution | None = None, **overrides: Any
) -> Classifier:
    """A Flax module to train from scratch: a paper's name such as "B/16", or `module:Name`, and its keys.

    For pretrained weights use `load(...).trainable()`. They fix more than a name does, such as the GELU.
    """
    spec = model_spec(name, **overrides)
    spec.check_used(overrides)
    return Classifier(spec, num_classes, execution or Execution())
