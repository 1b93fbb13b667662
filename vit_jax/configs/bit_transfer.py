"""BiT-HyperRule, the other fine-tuning recipe that the ViT paper runs for its ResNets."""

from ml_collections import ConfigDict

from vit_jax.configs import _datasets, transfer
from vit_jax.errors import check_range
from vit_jax.models import model_spec
from vit_jax.settings.provenance import describe
from vit_jax.settings.schema import defaults

# By the fewest examples that a row is for: steps, warm-up steps and mixup.
SCHEDULES = ((500_000, 20_000, 500, 0.1), (20_000, 10_000, 500, 0.1), (0, 500, 100, 0.0))
_TINY_IMAGES = ("cifar10", "cifar100")
VARIANTS = (*(f"dataset={dataset}" for dataset in transfer.TABLE_4), "model=R152x4")


def get_config(
    dataset: str = "imagenet", model: str = "R50x1", examples: int = 0, tiny_images: bool = False
) -> ConfigDict:
    """For `dataset=own`, give its `examples`, and `tiny_images` if they are under 96 x 96."""
    check_range("examples", examples, 0)
    config = defaults()
    data = _datasets.use(config, dataset, transfer.TABLE_4)
    config.data.num_examples = examples or data.num_examples
    _, steps, warmup_steps, mixup = next(row for row in SCHEDULES if config.data.num_examples >= row[0])
    resized, cropped = (512, 480) if model_spec(model) == model_spec("R152x4") else (448, 384)
    if tiny_images or dataset in _TINY_IMAGES:
        resized, cropped = 160, 128
    config.model.name = model
    config.init_from = transfer.PRETRAIN_WORKDIR
    config.update(image_size=cropped, batch_size=512, total_steps=steps, eval_every=steps // 5)
    config.augment.update(crop="resize_crop", crop_fraction=cropped / resized, flip=True, mixup=mixup)
    config.preprocess.update(resize="squash", crop_fraction=1.0)
    config.optimizer.update(name="sgd", learning_rate=0.003)
    config.schedule.update(decay="step", drop_at=(0.3, 0.6, 0.9), warmup_steps=warmup_steps)
    return describe(
        config,
        f"Fine-tuning of {model} on {data.title} by BiT-HyperRule.",
        "BiT, Section 3.3; the warm-up from big_transfer",
        assumed=["total_steps", "augment.mixup"] if dataset == "own" and not examples else [],
    )
