"""One VTAB-1k task, by the ViT paper's Table 4. `vit-jax eval --protocol=vtab` runs all 19."""

from ml_collections import ConfigDict

from vit_jax.configs import transfer
from vit_jax.data.sources.tfds.vtab import TASKS, TRAIN_SPLIT
from vit_jax.errors import check_choice
from vit_jax.settings.provenance import describe

VARIANTS = ("task=cifar100", "task=clevr_count", "development=True")


def get_config(task: str = "cifar100", model: str = "B/16", development: bool = False) -> ConfigDict:
    """With `development`, trains on 800 of the 1,000 examples and validates on the rest, for tuning."""
    check_choice("VTAB task", task, TASKS)
    row = TASKS[task]
    config = transfer.get_config("own", model)
    config.data.update(
        source=f"tfds:{row.dataset}",
        train_split=TRAIN_SPLIT if development else f"{TRAIN_SPLIT}+{row.validation_split}",
        validation_split=row.validation_split if development else None,
        test_split=row.test_split,
        label_key=row.label_key,
        num_classes=row.num_classes,
        num_examples=800 if development else 1000,
    )
    config.augment.update(crop="inception" if row.crop else "none", flip=row.flip)
    config.optimizer.learning_rate = 0.01
    config.schedule.warmup_steps = 200
    config.update(total_steps=2500, eval_every=None, keep_checkpoints=1)
    return describe(
        config,
        f"Fine-tuning of {model} on VTAB-1k's {task} (Table 4).",
        "ViT, Table 4; the splits from VTAB, and the warm-up and which tasks crop and flip from Scenic",
        assumed=["augment.crop", "augment.min_area"] if row.crop else [],
    )
