"""LeJEPA's pre-training, with the settings of its authors' example on Imagenette."""

from ml_collections import ConfigDict

from vit_jax.configs import _datasets
from vit_jax.errors import check_range
from vit_jax.settings.provenance import describe
from vit_jax.settings.schema import defaults

VARIANTS = ("dataset=imagenette", "dataset=imagenet,epochs=100", "dataset=own")


def get_config(model: str = "S/8", epochs: int = 800, dataset: str = "imagenette") -> ConfigDict:
    """`dataset=own` is for any `data.source`, with or without labels."""
    check_range("epochs", epochs, 1)
    config = defaults()
    data = _datasets.use(config, dataset, ("imagenette", "imagenet", "own"))
    config.model.update(name=model, gelu="erf", drop_path=0.1, projection=512)
    config.update(image_size=128, batch_size=256, epochs=epochs, eval_every=None)
    config.augment.update(crop="inception", min_area=0.08, flip=True, greyscale=0.2)
    config.augment.update(jitter=0.8, jitter_strength=(0.8, 0.8, 0.8, 0.2))
    config.preprocess.resize = "short_side"
    _datasets.imagenet_statistics(config)
    config.objective.update(name="lejepa", blur=(0.5, 0.5), solarise=(0.2, 0.2))
    config.optimizer.update(learning_rate=2e-3, weight_decay=0.05, decay_on=(".*",), clip_norm=None)
    config.schedule.update(warmup_epochs=1, end_rate=1e-3)
    config.monitor.update(queue_size=min(data.num_examples, 2**16), every=500, neighbours=20, gradients=True)
    config.evaluators.knn = dataset != "own"
    return describe(
        config,
        f"Self-supervised pre-training of {model} with LeJEPA on {data.title}.",
        "The example in LeJEPA's MINIMAL.md",
        assumed=["model.init", *(["epochs", "optimizer.learning_rate"] * (dataset != "imagenette"))],
    )
