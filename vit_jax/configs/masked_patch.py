"""Masked patch prediction, as the ViT paper ran it."""

from ml_collections import ConfigDict

from vit_jax.configs import _datasets
from vit_jax.models import model_spec
from vit_jax.settings.provenance import describe
from vit_jax.settings.schema import defaults

DATASETS = ("jft", "imagenet", "own")
VARIANTS = tuple(f"dataset={dataset}" for dataset in DATASETS)


def get_config(model: str = "B/16", dataset: str = "jft") -> ConfigDict:
    config = defaults()
    data = _datasets.use(config, dataset, DATASETS)
    config.model.name = model
    config.update(batch_size=4096, total_steps=1_000_000, eval_every=10_000)
    _datasets.usual_crops(config)
    config.objective.update(name="masked_patch", corruption=0.5, target="mean_colour")
    config.optimizer.update(learning_rate=2e-4, weight_decay=0.1, decay_on=(".*",))
    config.schedule.update(decay="cosine", warmup_steps=10_000)
    assumed = ["optimizer.weight_decay", "optimizer.decay_on", "augment.crop"]
    if model_spec(model) != model_spec("B/16") or dataset != "jft":
        assumed += ["optimizer.learning_rate", "total_steps"]
    summary = f"Self-supervised pre-training of {model} on {data.title} by masked patch prediction."
    return describe(config, summary, "ViT, Appendix B.1.2", assumed=assumed)
