"""Table 2's ImageNet fine-tuning: a higher resolution, and Polyak averaging."""

from ml_collections import ConfigDict

from vit_jax.configs import transfer
from vit_jax.errors import check_choice
from vit_jax.settings.provenance import describe

IMAGE_SIZES = {"L/16": 512, "H/14": 518}
VARIANTS = tuple(f"model={model}" for model in IMAGE_SIZES)


def get_config(model: str = "L/16") -> ConfigDict:
    name = transfer.released_name(model) or model
    check_choice("model of Table 2", name, IMAGE_SIZES)
    config = transfer.get_config("imagenet", name)
    config.image_size = IMAGE_SIZES[name]
    config.optimizer.polyak = 0.9999
    return describe(
        config,
        f"Fine-tuning of {name} on ImageNet at {config.image_size} px, with Polyak averaging (Table 2).",
        f"ViT, Section 4.1, on top of {transfer.SOURCE}",
        assumed=config.about.assumed,
    )
