"""The small CPU preset of each self-supervised method. Give it real images with data.source."""

from typing import Any

from ml_collections import ConfigDict

from vit_jax.errors import check_choice
from vit_jax.settings.schema import defaults

_HEADS = dict(hidden_dim=256, output_dim=64)
_DINO: dict[str, Any] = dict(_HEADS, prototypes=256, momentum=0.95, local_views=2, local_size=16)
# A teacher that moves this fast would outrun a slower centre, and use only a few prototypes.
_DINO |= dict(centre_momentum=0.5, local_area=(0.1, 0.4), local_blur=0.0)
_OBJECTIVES: dict[str, dict[str, Any]] = {
    "moco_v3": dict(_HEADS, momentum=0.95),
    "simclr": dict(_HEADS, temperature=0.2),
    "byol": dict(_HEADS, momentum=0.95),
    "swav": dict(_HEADS, prototypes=64, freeze_prototypes_steps=50, head_norm=True),
    "masked_patch": dict(target="colour_grid"),
    "mae": dict(decoder_width=64, decoder_depth=1, decoder_heads=4, decoder_mlp_ratio=2.0),
    "dino": _DINO,
    "dinov2": dict(_DINO, teacher_temperature=(0.04, 0.04)),
    "lejepa": dict(hidden_dim=256, directions=64, sigreg_weight=0.05),
}
# One view and no teacher make a step cheap, and DINO learns slowly.
_STEPS = dict(masked_patch=1200, mae=1200, dino=1200, dinov2=1000)


def get_config(objective: str = "moco_v3") -> ConfigDict:
    check_choice("objective", objective, _OBJECTIVES)
    config = defaults()
    config.about.summary = f"A few minutes of self-supervision on a CPU; objective={'|'.join(_OBJECTIVES)}."
    config.data.source = "digits"
    config.image_size = 32
    config.model.update(name="MoCo-S/8", depth=3, width=64, mlp_dim=128, num_heads=4)
    config.objective.update(name=objective, **_OBJECTIVES[objective])
    config.optimizer.update(learning_rate=2e-3, weight_decay=0.1, clip_norm=3.0)
    config.schedule.warmup_share = 0.1
    config.monitor.update(queue_size=4096, every=50, queries=1024, neighbours=20, gradients=True)
    config.update(batch_size=128, total_steps=_STEPS.get(objective, 600), log_every=25, eval_every=None)
    if objective in ("masked_patch", "mae"):
        config.model.pool = "mean"  # No loss reaches a class token.
        config.augment.flip = True
    else:
        # Tiny images have little to spare, so crops are larger and nothing is blurred.
        config.augment.update(crop="inception", min_area=0.4, flip=True, jitter=0.8, greyscale=0.2)
        config.objective.update(blur=(0.0, 0.0), solarise=(0.0, 0.0))
    if objective in ("dino", "dinov2", "lejepa"):
        config.optimizer.update(name="muon", learning_rate=3e-3, beta2=0.95)
        config.model.pool = "mean"
    return config
