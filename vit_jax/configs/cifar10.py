"""A small ViT on CIFAR-10 with AdamW: the baseline of `fast:dataset=cifar10`."""

from ml_collections import ConfigDict

from vit_jax.configs import _datasets, fashion_mnist


def get_config() -> ConfigDict:
    config = fashion_mnist.get_config()
    config.about.summary = "A 4-layer ViT on CIFAR-10, with shifts and flips; a few minutes on a laptop."
    _datasets.use(config, "cifar10", ["cifar10"])
    config.data.channels = 3
    config.model.name = "Ti/4"
    config.augment.update(crop="pad", padding=4, flip=True)
    config.optimizer.learning_rate = 2e-3
    config.update(image_size=32, batch_size=64, total_steps=1200, eval_every=None)
    return config
