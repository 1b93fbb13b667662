"""A small ViT on Fashion-MNIST from TFDS."""

from ml_collections import ConfigDict

from vit_jax.settings.schema import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.about.summary = "A 4-layer ViT on TFDS's Fashion-MNIST; a few minutes on a laptop."
    config.data.update(source="tfds:fashion_mnist", num_classes=10, channels=1, num_examples=60_000)
    config.image_size = 28
    config.model.update(name="Ti/7", depth=4, width=64, mlp_dim=256, num_heads=4)
    config.optimizer.update(learning_rate=3e-3, weight_decay=0.1, clip_norm=1.0)
    config.schedule.warmup_share = 0.1
    config.update(batch_size=128, total_steps=2500, eval_every=1250)
    return config
