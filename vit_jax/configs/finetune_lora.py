"""LoRA between two fits of the head. `vit-jax fit --tune` suits this recipe to its model and its data."""

from ml_collections import ConfigDict

from vit_jax.configs import finetune_adamw
from vit_jax.errors import check_choice
from vit_jax.measures import BY_PREDICTION


def get_config(predicts: str = "classes") -> ConfigDict:
    """`predicts` is classes, or numbers for `data.target_key`, or masks for `data.mask_key`."""
    check_choice("predicts", predicts, BY_PREDICTION)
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
    if predicts == "numbers":
        config.objective.update(name="regression", error="absolute")
        # A crop or a mirror could change the very size, place or angle that is measured.
        config.augment.update(crop="pad", padding=8, flip=False)
        config.schedule.phases = ("0.5 image_size=50%", "0.3 image_size=70%")
        config.optimizer.rate_multipliers = ("head=0.05",)
    if predicts == "masks":
        config.objective.name = "segmentation"
        config.augment.update(min_area=0.3, max_area=1.0)
        config.schedule.phases = ("0.5 image_size=50%", "0.4 image_size=70%")
        config.optimizer.rate_multipliers = ("head=0.5",)
    return config
