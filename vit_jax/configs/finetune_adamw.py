"""Fine-tuning as it is usually done today. `finetune` follows the ViT paper instead."""

from ml_collections import ConfigDict

from vit_jax.configs import finetune


def get_config() -> ConfigDict:
    config = finetune.get_config()
    config.about.update(
        summary="Fine-tune on a small folder with AdamW and layer decay, from a fitted head.",
        source="",
        assumed=(),
    )
    config.update(init_from="hf:facebook/dinov2-small", fit_head=True, total_steps=150)
    config.execution.dtype = "fastest"
    config.data.cache_photos = True
    config.augment.antialias_above = 1.0  # As evaluation does, and so as the fitted head saw the images.
    config.objective.class_weights = "balanced"
    config.optimizer.update(name="adamw", learning_rate=1e-5, layer_decay=0.8, weight_decay=0.05)
    return config
