"""A linear classifier on a frozen backbone, as MoCo v3's released code trains it."""

from ml_collections import ConfigDict

from vit_jax.configs import _datasets, transfer
from vit_jax.models import model_spec
from vit_jax.settings.loading import set_value
from vit_jax.settings.provenance import describe
from vit_jax.settings.schema import defaults

# Wide, since the best rate goes with the features' scale: MoCo's own differ 30-fold between its models.
RATE_FACTORS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
_PUBLISHED = {"B/16": 76.7}
VARIANTS = ("grid=False", "dataset=own")


def get_config(dataset: str = "imagenet", model: str = "B/16", grid: bool = True) -> ConfigDict:
    """With `grid`, a development split chooses among eight rates. Without, the released rate is used."""
    config = defaults()
    data, spec = _datasets.use(config, dataset, transfer.TABLE_4), model_spec(model)
    config.model.name = model
    config.init_from = "runs/moco_v3"
    config.objective.name = "linear_probe"
    _datasets.usual_crops(config)
    config.optimizer.update(
        name="sgd", learning_rate=3.0 if spec.is_transformer else 0.1, reference_batch=256
    )
    config.update(batch_size=1024, epochs=90.0, eval_every=10_000, keep_checkpoints=1)
    assumed = []
    if grid:
        config.objective.rate_factors = RATE_FACTORS
        config.need_validation = True
        for key, value in _datasets.development_split(dataset).items():
            set_value(config, key, value)
        assumed = ["objective.rate_factors", "data.validation_split" if data.development else "data.holdout"]
    if dataset != "imagenet":
        assumed += ["epochs", "batch_size"]
    top_1 = next((score for name, score in _PUBLISHED.items() if model_spec(name) == spec), None)
    return describe(
        config,
        f"A linear probe of {model} on {data.title}" + (", at eight rates in one pass." if grid else "."),
        "MoCo v3's released code, which lowers the rate each epoch where this does so each step",
        assumed=assumed,
        published=f"{top_1}% from the released MoCo v3 weights of 300 epochs (MoCo v3)" if top_1 else "",
    )
