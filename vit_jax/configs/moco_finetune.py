"""End-to-end fine-tuning of a MoCo v3 ViT on ImageNet, which is the DeiT recipe made shorter."""

from typing import NamedTuple

from ml_collections import ConfigDict

from vit_jax.configs import deit, moco_v3
from vit_jax.errors import UserError
from vit_jax.models import model_spec
from vit_jax.settings.provenance import describe


class Row(NamedTuple):
    epochs: int
    drop_path: float
    top_1: float


ROWS = {"MoCo-B/16": Row(150, 0.1, 83.2), "MoCo-L/16": Row(100, 0.5, 84.1)}
VARIANTS = tuple(f"model={model}" for model in ("S/16", "B/16", "L/16"))


def get_config(model: str = "B/16", dataset: str = "imagenet") -> ConfigDict:
    name = moco_v3.backbone_name(model)
    if not model_spec(name).is_transformer:
        raise UserError(f"MoCo v3's fine-tuning recipes are for ViTs; for {model}, use `transfer`.")
    config, row = deit.get_config(name, dataset), ROWS.get(name, ROWS["MoCo-B/16"])
    config.init_from = "runs/moco_v3"  # Where `vit-jax train --config=moco_v3` writes by default.
    config.epochs = row.epochs
    # DeiT's model has a learned table, which starts from the fixed one.
    config.model.update(drop_path=row.drop_path, position="learned")
    return describe(
        config,
        f"End-to-end fine-tuning of a self-supervised {name}.",
        "MoCo v3, Section 6.3, with the defaults of DeiT's main.py",
        assumed=() if name in ROWS else ("epochs", "model.drop_path"),
        published=f"{row.top_1}% on ImageNet (MoCo v3)" if dataset == "imagenet" else "",
    )
