"""MoCo v3's four transfer recipes."""

from typing import NamedTuple

from ml_collections import ConfigDict

from vit_jax.configs import _datasets, moco_finetune
from vit_jax.settings.provenance import describe
from vit_jax.settings.schema import defaults


class Row(NamedTuple):
    weight_decay: float
    drop_path: float
    mixup: float
    cutmix: float
    top_1: float  # Of ViT-B, the one model whose settings were released.


ROWS = {
    "cifar10": Row(0.1, 0.1, 0.8, 1.0, 98.9),
    "cifar100": Row(0.1, 0.1, 0.5, 1.0, 90.5),
    "flowers": Row(0.3, 0.1, 0.0, 0.0, 97.7),
    "pets": Row(0.1, 0.0, 0.8, 0.0, 93.2),
}
VARIANTS = tuple(f"dataset={dataset}" for dataset in ROWS)


def get_config(dataset: str = "cifar10", model: str = "B/16") -> ConfigDict:
    config = moco_finetune.get_config(model)
    data, row = _datasets.use(config, dataset, ROWS), ROWS[dataset]
    if dataset == "flowers":  # TFDS's validation split is trained on here, so it must not also validate.
        config.data.update(train_split="train+validation", num_examples=2 * data.num_examples)
    config.update(epochs=100, eval_every=500)
    config.model.drop_path = row.drop_path
    config.preprocess.interpolation = "bilinear"
    config.augment.update(defaults().augment.to_dict())
    config.augment.update(crop="inception", min_area=0.05, flip=True, mixup=row.mixup, cutmix=row.cutmix)
    # The authors pass this to DeiT's script, which scales it by batch / 512, as `reference_batch` does.
    config.optimizer.update(learning_rate=3e-4, weight_decay=row.weight_decay)
    config.schedule.warmup_epochs = 3
    borrowed = ("optimizer.learning_rate", "optimizer.weight_decay", "model.drop_path", "augment.mixup")
    return describe(
        config,
        f"Transfer of a self-supervised {config.model.name} to {data.title}.",
        "MoCo v3, Section 6.4, and the transfer folder of the authors' repository",
        assumed=() if config.model.name == "MoCo-B/16" else borrowed,
        published=f"{row.top_1}% on {data.title} (MoCo v3's repository)",
    )
