"""Fine-tuning: the ViT paper's Table 4. `transfer_rates` searches each row's rates, as the paper did."""

from typing import NamedTuple

from ml_collections import ConfigDict

from vit_jax.configs import _datasets
from vit_jax.models import model_spec
from vit_jax.settings.provenance import describe
from vit_jax.settings.schema import defaults


class Row(NamedTuple):
    steps: int
    warmup_steps: int
    rates: tuple[float, ...]


_SMALL_RATES = (0.001, 0.003, 0.01, 0.03)
# The VTAB row is the `vtab` config. The paper has none for "own", which takes that of the small sets.
TABLE_4 = {
    "imagenet": Row(20_000, 500, (0.003, 0.01, 0.03, 0.06)),
    "cifar10": Row(10_000, 500, _SMALL_RATES),
    "cifar100": Row(10_000, 500, _SMALL_RATES),
    "pets": Row(500, 100, _SMALL_RATES),
    "flowers": Row(500, 100, _SMALL_RATES),
    "own": Row(500, 100, _SMALL_RATES),
}
# The paper's own ImageNet-21k models.
RELEASED = {
    "B/16": "hf:google/vit-base-patch16-224-in21k",
    "B/32": "hf:google/vit-base-patch32-224-in21k",
    "L/16": "hf:google/vit-large-patch16-224-in21k",
    "L/32": "hf:google/vit-large-patch32-224-in21k",
    "H/14": "hf:google/vit-huge-patch14-224-in21k",
}
PRETRAIN_WORKDIR = "runs/pretrain"  # Where `vit-jax train --config=pretrain` writes by default.
SOURCE = "ViT, Table 4; the warm-up from big_vision and the crops from Google's vision_transformer"
VARIANTS = tuple(f"dataset={dataset}" for dataset in TABLE_4)


def released_name(model: str) -> str:
    """The model's key in `RELEASED`, however it was spelt, or else nothing."""
    return next((name for name in RELEASED if model_spec(name) == model_spec(model)), "")


def get_config(dataset: str = "imagenet", model: str = "B/16") -> ConfigDict:
    config = defaults()
    data, row = _datasets.use(config, dataset, TABLE_4), TABLE_4[dataset]
    config.model.name = model
    config.init_from = RELEASED.get(released_name(model), PRETRAIN_WORKDIR)
    config.update(image_size=384, batch_size=512, total_steps=row.steps, eval_every=row.steps // 5)
    config.augment.update(crop="inception", min_area=0.05, flip=True)
    config.preprocess.update(resize="squash", crop_fraction=1.0)
    config.optimizer.update(name="sgd", learning_rate=row.rates[2], clip_norm=1.0, momentum_dtype="bfloat16")
    config.schedule.warmup_steps = row.warmup_steps
    assumed = ["optimizer.learning_rate", *(["total_steps"] if dataset == "own" else [])]
    return describe(config, f"Fine-tuning of {model} on {data.title} (Table 4).", SOURCE, assumed=assumed)
