"""The recipe of `vit-jax fit --tune`, as a training run for any mesh."""

from ml_collections import ConfigDict

from vit_jax.configs import finetune_adamw


def get_config() -> ConfigDict:
    config = finetune_adamw.get_config()
    config.about.summary = "Fine-tune on a small folder with LoRA, between two fits of the head."
    config.model.update(lora_rank=8, lora_on=("query", "key", "value", "out", "mlp"))
    config.update(total_steps=300)
    config.augment.update(min_area=0.08, max_area=0.6)
    config.objective.label_smoothing = 0.1
    config.optimizer.update(learning_rate=1e-3, layer_decay=None, weight_decay=1e-3)
    return config
