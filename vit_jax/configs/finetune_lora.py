"""LoRA between two fits of the head. `vit-jax fit --tune` suits this recipe to its model and its data."""

from ml_collections import ConfigDict

from vit_jax.configs import finetune_adamw


def get_config() -> ConfigDict:
    config = finetune_adamw.get_config()
    config.about.summary = "Fine-tune on a small folder with LoRA, between two fits of the head."
    config.update(batch_size=8, total_steps=600, log_every=50)
    config.model.update(lora_rank=8, lora_on=("query", "key", "value", "out", "mlp"))
    # Small crops in small images cost little, and show things at the scale that evaluation does.
    config.augment.update(min_area=0.08, max_area=0.6)
    config.schedule.phases = ("0.7 image_size=50%", "0.3 image_size=70%")
    config.objective.update(label_smoothing=0.1, logit_scale=0.3)
    config.optimizer.update(learning_rate=1.25e-3, layer_decay=None, weight_decay=1e-3)
    config.optimizer.rate_multipliers = ("head=8",)
    return config
