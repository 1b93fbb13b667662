"""The DeiT recipe: ImageNet alone, with strong augmentation and no distillation."""

from ml_collections import ConfigDict

from vit_jax.configs import _datasets
from vit_jax.settings.provenance import describe
from vit_jax.settings.schema import defaults

VARIANTS = tuple(f"model={model}" for model in ("Ti/16", "S/16", "B/16"))


def get_config(model: str = "B/16", dataset: str = "imagenet") -> ConfigDict:
    config = defaults()
    data = _datasets.use(config, dataset, ("imagenet", "own"))
    config.update(batch_size=1024, epochs=300, eval_every=5000)
    config.model.update(name=model, gelu="erf", drop_path=0.1)
    _datasets.usual_crops(config)
    _datasets.imagenet_statistics(config)
    config.preprocess.interpolation = "bicubic"
    config.augment.update(interpolation="bicubic", repeats=3, erase=0.25, mixup=0.8, cutmix=1.0)
    config.augment.update(
        randaugment_style="timm", randaugment_ops=2, randaugment_magnitude=9.0, randaugment_std=0.5
    )
    config.objective.label_smoothing = 0.1
    # DeiT also keeps an average of the weights, but what it evaluates is the model itself.
    config.optimizer.update(learning_rate=5e-4, reference_batch=512, weight_decay=0.05)
    config.schedule.update(warmup_epochs=5, start_rate=1e-6, end_rate=1e-5)
    return describe(
        config,
        f"The DeiT recipe for {model} on {data.title}.",
        "The defaults of DeiT's main.py",
        assumed=["model.init"],  # Ours is the ViT paper's, where DeiT has timm's truncated normal.
    )
