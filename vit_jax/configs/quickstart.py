"""A tiny ViT on the embedded handwritten digits: no download, about a minute on a laptop."""

from ml_collections import ConfigDict

from vit_jax.settings.schema import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.about.summary = "A tiny ViT on the embedded digits; needs no download."
    config.data.source = "digits"
    config.image_size = 8
    config.model.update(name="Ti/4", depth=2, width=64, mlp_dim=128, num_heads=4)
    config.augment.mixup = 0.2
    config.objective.label_smoothing = 0.1
    config.optimizer.update(learning_rate=3e-3, weight_decay=0.1, clip_norm=1.0)
    config.schedule.warmup_share = 0.1
    config.update(batch_size=64, total_steps=1000, eval_every=250)
    return config
