"""Table 4's search over learning rates, on a development split of the training data."""

from ml_collections import ConfigDict

from vit_jax.configs import _datasets, transfer
from vit_jax.errors import check_choice
from vit_jax.settings.provenance import describe
from vit_jax.settings.sweep_format import grid, sweep

# Top-1 at 384 px from ImageNet-21k (Tables 2 and 5). Table 2's ImageNet column used larger images.
PUBLISHED = {
    "imagenet": {"B/16": 83.97, "B/32": 81.28, "L/16": 85.15, "L/32": 80.99, "H/14": 85.13},
    "cifar10": {"L/16": 99.15},
    "cifar100": {"L/16": 93.25},
    "pets": {"L/16": 94.67},
    "flowers": {"L/16": 99.61},
}
VARIANTS = transfer.VARIANTS


def get_config(dataset: str = "imagenet", model: str = "B/16") -> ConfigDict:
    check_choice("dataset", dataset, transfer.TABLE_4)
    config = sweep(
        f"transfer:dataset={dataset},model={model}",
        grid({"optimizer.learning_rate": transfer.TABLE_4[dataset].rates}),
        shared=_datasets.development_split(dataset),
    )
    top_1 = PUBLISHED.get(dataset, {}).get(transfer.released_name(model))
    return describe(
        config,
        f"Table 4's learning rates for {model} on {_datasets.DATASETS[dataset].title}.",
        transfer.SOURCE,
        assumed=config.about.assumed if dataset == "own" else (),
        published=f"{top_1}% once the best rate is rerun on all the training data (ViT)" if top_1 else "",
    )
