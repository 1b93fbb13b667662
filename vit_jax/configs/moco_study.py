"""The MoCo v3 paper's studies, as sweeps.

Trials are ranked by kNN accuracy on 1% of ImageNet's training images, which they do not train on. The
published figures are linear-probe accuracies: run `linear_probe` on a trial to compare with them.
"""

from ml_collections import ConfigDict

from vit_jax.configs import _datasets, _studies, moco_v3
from vit_jax.configs._studies import Study
from vit_jax.errors import check_choice
from vit_jax.models import model_spec
from vit_jax.settings.sweep_format import grid, zipped

_RATE = "optimizer.learning_rate"
_RATES = {_RATE: (0.5e-4, 1e-4, 1.5e-4)}
_LEARNED_PATCHES = {"objective.freeze_patches": False}
_BOTH_PROJECTIONS = {"objective.freeze_patches": (False, True)}
_CLIP_PATCHES = {"optimizer.clip_on": "patch_embedding"}

# The stability studies and the search run for 100 epochs, and the rest for 300.
SHORT_STUDIES = {
    "batch_size": Study(
        "Stability against the batch size.",
        "Section 4.1",
        grid({"batch_size": (1024, 2048, 4096, 6144)}),
        published="71.5, 72.6, 72.2 and 69.7",
        shared=_LEARNED_PATCHES | {_RATE: 1e-4},
    ),
    "rate": Study(
        "Stability against the learning rate.",
        "Section 4.1",
        grid(_RATES),
        published="70.4, 72.2 and 71.7",
        shared=_LEARNED_PATCHES,
    ),
    "optimizer": Study(
        "LAMB over learning rates, beside AdamW.",
        "Section 4.1",
        grid({"optimizer.name": ["lamb"], _RATE: (3e-4, 5e-4, 6e-4, 8e-4), "optimizer.weight_decay": [1e-3]})
        + grid({"optimizer.name": ["adamw"], _RATE: [1e-4]}),
        assumed=("optimizer.weight_decay",),
        shared=_LEARNED_PATCHES,
    ),
    "frozen_patches": Study(
        "A learned against a fixed random patch projection, over learning rates.",
        "Section 4.2",
        grid(_BOTH_PROJECTIONS, _RATES),
        published="70.4, 72.2, 71.7 (learned) and 70.8, 72.8, 73.4 (fixed)",
    ),
    "frozen_patches_others": Study(
        "A learned against a fixed random patch projection, in SimCLR, BYOL and SwAV.",
        "Section 4.2",
        grid({"args.objective": ("simclr", "byol", "swav")}, _BOTH_PROJECTIONS),
    ),
    "patch_projection": Study(
        "A learned patch projection with BatchNorm, WeightNorm or a clipped gradient, beside a fixed one.",
        "Section 4.2",
        grid(_BOTH_PROJECTIONS)
        + grid([_LEARNED_PATCHES], {"model.patch_norm": ("batch", "weight")})
        + grid([_LEARNED_PATCHES | _CLIP_PATCHES], {"optimizer.clip_norm": (1e-2, 1e-4, 1e-6)}),
        assumed=("optimizer.clip_norm",),
    ),
    "search": Study(
        "The 100-epoch search over learning rate and weight decay that comes before a long run.",
        "Section 5",
        grid({_RATE: (0.5e-4, 1e-4, 1.5e-4, 2e-4), "optimizer.weight_decay": (0.03, 0.1, 0.3)}),
        assumed=(_RATE, "optimizer.weight_decay"),
    ),
}
STUDIES = SHORT_STUDIES | {
    "framework": Study(
        "MoCo v3, SimCLR, BYOL and SwAV, with ViT-S and ViT-B.",
        "Section 6.1",
        grid({"args.model": ("S/16", "B/16"), "args.objective": tuple(moco_v3.OBJECTIVES)}),
    ),
    "positions": Study(
        "Sine-cosine, learned and no position embedding.",
        "Section 6.2",
        grid({"model.position": ("sincos", "learned", "none")}),
        published="76.5, 76.1 and 74.9",
    ),
    "class_token": Study(
        "The class token against pooling, with and without the final LayerNorm.",
        "Section 6.2",
        zipped(
            {
                "model.pool": ("token", "mean", "mean"),
                "model.final_norm": ("before_pool", "before_pool", "none"),
            }
        ),
        published="76.5, 69.7 and 76.3",
    ),
    "head_norm": Study(
        "The heads with and without BatchNorm; without, the paper had to halve the batch.",
        "Section 6.2",
        zipped({"objective.head_norm": (True, False), "batch_size": (4096, 2048)}),
        published="76.5 and 74.4",
    ),
    "predictor": Study(
        "With and without the prediction head.",
        "Section 6.2",
        grid({"objective.predictor_layers": (2, 0)}),
        published="76.5 and 75.5",
    ),
    "momentum": Study(
        "The key encoder's momentum.",
        "Section 6.2",
        grid({"objective.momentum": (0.0, 0.9, 0.99, 0.999)}),
        # The authors' code raises m to 1, which would undo m = 0; the paper does not say what it did here.
        assumed=("objective.momentum_schedule",),
        shared={"objective.momentum_schedule": "constant"},
    ),
}
_LARS_SEARCH = grid({_RATE: (0.15, 0.3, 0.6, 1.2), "optimizer.weight_decay": (0.5e-6, 1e-6, 1.5e-6)})
VARIANTS = tuple(f"name={name}" for name in STUDIES)


def get_config(
    name: str = "frozen_patches", model: str = "B/16", objective: str = "moco_v3", dataset: str = "imagenet"
) -> ConfigDict:
    """The other arguments are `moco_v3`'s. With `dataset=own`, the kNN ranking needs labels."""
    check_choice("study", name, STUDIES)
    study, backbone = STUDIES[name], moco_v3.backbone_name(model)
    check_choice("dataset", dataset, ("imagenet", "own"))
    if name == "search" and not model_spec(backbone).is_transformer:
        study = study._replace(trials=_LARS_SEARCH)
    as_published = study.published and (backbone, objective, dataset) == ("MoCo-B/16", "moco_v3", "imagenet")
    published = f"{study.published}% with a linear probe, trained on all of ImageNet" if as_published else ""
    epochs = 100 if name in SHORT_STUDIES else 300
    return _studies.as_sweep(
        study._replace(published=published),
        "MoCo v3",
        f"moco_v3:model={backbone},objective={objective},epochs={epochs},dataset={dataset}",
        "validation/knn",
        {"evaluators.knn": True, **_datasets.development_split(dataset)},
    )
