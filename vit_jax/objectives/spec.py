"""The `objective.*` keys, and the built-in objectives' names."""

from typing import Any, Self

from vit_jax.components import Kind, Section
from vit_jax.objectives.base import Objective
from vit_jax.objectives.byol import BYOL
from vit_jax.objectives.dino import DINO
from vit_jax.objectives.dinov2 import DINOv2
from vit_jax.objectives.distill import Distill
from vit_jax.objectives.lejepa import LeJEPA
from vit_jax.objectives.linear_probe import LinearProbe
from vit_jax.objectives.mae import MAE
from vit_jax.objectives.masked_patch import MaskedPatch
from vit_jax.objectives.moco_v3 import MoCoV3
from vit_jax.objectives.regression import Regression
from vit_jax.objectives.segmentation import Segmentation
from vit_jax.objectives.simclr import SimCLR
from vit_jax.objectives.supervised import Supervised
from vit_jax.objectives.swav import SwAV

OBJECTIVES = Kind(
    "objective.name",
    dict(
        supervised=Supervised,
        regression=Regression,
        segmentation=Segmentation,
        linear_probe=LinearProbe,
        masked_patch=MaskedPatch,
        moco_v3=MoCoV3,
        simclr=SimCLR,
        byol=BYOL,
        swav=SwAV,
        mae=MAE,
        dino=DINO,
        dinov2=DINOv2,
        lejepa=LeJEPA,
        distill=Distill,
    ),
    Objective,
)


class ObjectiveSpec(Section):
    KINDS = (OBJECTIVES,)

    # What the model is trained to do. `data.target_key` and `data.mask_key` choose their own. See
    # docs/extending.md#an-objective for your own.
    name: str = "supervised"

    def with_defaults(self, **defaults: Any) -> Self:
        return self.replace(**{name: x for name, x in defaults.items() if getattr(self, name) is None})
