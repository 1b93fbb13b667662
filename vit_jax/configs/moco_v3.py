"""MoCo v3's pre-training, and the three frameworks that the paper compares it with."""

from typing import NamedTuple

from ml_collections import ConfigDict

from vit_jax.configs import _datasets
from vit_jax.errors import check_choice, check_range
from vit_jax.models import model_spec
from vit_jax.settings.provenance import describe
from vit_jax.settings.schema import defaults


class Row(NamedTuple):
    rate: float  # For a batch of 256.
    weight_decay: float
    momentum: float = 0.99
    top_1: float | None = None  # Of the linear probe, in the authors' repository.


# By objective, model and epochs. Any other combination borrows a row, and says so in about.assumed.
SETTINGS = {
    ("moco_v3", "MoCo-B/16", 300): Row(1.5e-4, 0.1, top_1=76.7),
    ("moco_v3", "MoCo-B/16", 100): Row(1.5e-4, 0.1),
    ("moco_v3", "MoCo-S/16", 300): Row(1.5e-4, 0.1, top_1=73.2),
    ("simclr", "MoCo-B/16", 100): Row(2e-4, 0.1),
    ("byol", "MoCo-B/16", 100): Row(1e-4, 0.03),
    ("moco_v3", "ResNet50", 300): Row(0.3, 1e-6, top_1=72.8),
    ("moco_v3", "ResNet50", 100): Row(0.6, 1e-6, top_1=68.9),
    ("moco_v3", "ResNet50", 1000): Row(0.3, 1.5e-6, 0.996, top_1=74.6),
}
OBJECTIVES = {"moco_v3": "MoCo v3", "simclr": "SimCLR", "byol": "BYOL", "swav": "SwAV"}
_MODELS = ("MoCo-S/16", "MoCo-B/16", "MoCo-L/16", "MoCo-H/14", "BN-B/16", "BN-H/14", "BN-L/7", "ResNet50")
_SHORT_NAMES = {"s": "S/16", "b": "B/16", "l": "L/16", "h": "H/14", "bn": "BN-B/16", "r50": "ResNet50"}
VARIANTS = (
    *(f"model={model.removeprefix('MoCo-')}" for model in _MODELS),
    *(f"model=ResNet50,epochs={epochs}" for epochs in (100, 1000)),
    *(f"objective={objective},epochs=100" for objective in OBJECTIVES),
    "dataset=own",
)


def backbone_name(model: str) -> str:
    """A plain ViT's name, such as B/16 or B, means MoCo v3's form of that model here."""
    plain = model.strip().lower().removeprefix("vit-")
    name = _SHORT_NAMES.get(plain, model)
    spec = model_spec(name)
    if spec.family == "vit" and not spec.hybrid and spec.init != "moco":
        name = f"MoCo-{name.strip().upper().removeprefix('VIT-')}"
    return next((known for known in _MODELS if model_spec(known) == model_spec(name)), name)


def get_config(
    model: str = "B/16", objective: str = "moco_v3", epochs: int = 300, dataset: str = "imagenet"
) -> ConfigDict:
    """`dataset=own` is for any `data.source`, with or without labels."""
    check_choice("objective", objective, OBJECTIVES)
    check_range("epochs", epochs, 1)
    config, name = defaults(), backbone_name(model)
    is_transformer = model_spec(name).is_transformer
    data = _datasets.use(config, dataset, ("imagenet", "own"))
    config.model.name = name
    config.update(batch_size=4096, epochs=epochs, eval_every=None)
    _datasets.usual_crops(config)
    _datasets.imagenet_statistics(config)
    config.augment.update(jitter=0.8, greyscale=0.2)
    config.monitor.update(queue_size=data.num_examples // 10, gradients=True)
    config.evaluators.knn = dataset == "imagenet"

    stand_in = "MoCo-B/16" if is_transformer else "ResNet50"
    nearest = [(objective, name, epochs), (objective, stand_in, 100), ("moco_v3", stand_in, 300)]
    if objective == "moco_v3":
        del nearest[1]
    key = next(key for key in nearest if key in SETTINGS)
    row = SETTINGS[key]
    config.objective.update(name=objective, momentum=row.momentum, freeze_patches=is_transformer)
    config.optimizer.update(learning_rate=row.rate, reference_batch=256, weight_decay=row.weight_decay)
    if is_transformer:
        config.optimizer.decay_on = (".*",)
        config.schedule.warmup_epochs = 40
    else:
        config.optimizer.name = "lars"
        config.schedule.warmup_epochs = 10
        config.augment.min_area = 0.2
        if objective == "moco_v3":
            config.objective.update(temperature=1.0, projector_layers=2, predictor_output_norm=False)

    assumed = [] if key == nearest[0] else ["optimizer.learning_rate", "optimizer.weight_decay"]
    if objective != "moco_v3":  # The paper gives neither the views nor the heads' widths that they had.
        assumed += ["augment.jitter_strength", "objective.blur", "objective.solarise", "objective.hidden_dim"]
    has_result = row.top_1 and dataset == "imagenet"
    return describe(
        config,
        f"Self-supervised pre-training of {name} with {OBJECTIVES[objective]} on {data.title}.",
        "MoCo v3, Section 5, and the authors' repository",
        assumed=assumed,
        published=f"{row.top_1}% on ImageNet with a linear probe (MoCo v3's repository)"
        if has_result
        else "",
    )
