"""The work that speed is measured on."""

from ml_collections import ConfigDict

from vit_jax.settings.schema import defaults


def get_config(model: str = "B/16") -> ConfigDict:
    config = defaults()
    config.about.summary = "Supervised AdamW on synthetic 224 px images, with no dropout or augmentation."
    config.model.name = model
    config.data.update(source="synthetic", num_classes=1000)
    config.optimizer.weight_decay = 0.1
    config.evaluators.classify = False
    config.update(batch_size=256, total_steps=100, log_every=10, eval_every=None, checkpoint_every=None)
    return config
