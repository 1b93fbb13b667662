"""Each data set's baseline, changed to need less work. Only `conv` changes the model's size."""

from ml_collections import ConfigDict

from vit_jax.configs import _datasets, big_vision_s16, cifar10, fashion_mnist
from vit_jax.errors import check_choice
from vit_jax.settings.provenance import describe

_DATASETS = ("fashion_mnist", "cifar10", "imagenet", "own")
_LENGTHS = ("short", "long")  # Of the runs with a convolutional stem.
VARIANTS = (
    *(f"dataset={name}" for name in _DATASETS),
    *(f"dataset=cifar10,conv={name}" for name in _LENGTHS),
)


def get_config(dataset: str = "fashion_mnist", conv: str | None = None) -> ConfigDict:
    check_choice("dataset", dataset, _DATASETS)
    if conv:
        return _with_convolutions(dataset, conv)
    if dataset == "fashion_mnist":
        return _fashion_mnist()
    return _cifar10() if dataset == "cifar10" else _large(dataset)


def _with_muon(config: ConfigDict) -> ConfigDict:
    config.optimizer.update(name="muon", beta2=0.95)
    config.schedule.update(decay="linear", warmup_steps=None, warmup_share=0.05)
    config.model.pool = "mean"
    config.execution.dtype = "fastest"
    return config


def _fashion_mnist() -> ConfigDict:
    """An image has only 16 patches, so it has none to spare."""
    config = _with_muon(fashion_mnist.get_config())
    config.about.summary = f"A baseline's accuracy in less time; dataset={'|'.join(_DATASETS)}."
    config.model.update(position="rotary", rotary_base=3.0)
    config.preprocess.update(mean=(0.286,), std=(0.353,))  # The training images' own.
    config.optimizer.update(learning_rate=1.6e-2, muon_momentum=0.85, weight_decay=0.4)
    config.optimizer.rate_multipliers = ("patch_embedding=0.2", "head=3")
    config.schedule.warmup_share = 0.03
    config.update(batch_size=256, total_steps=420, eval_every=None)
    return config


def _cifar10() -> ConfigDict:
    config = _with_muon(cifar10.get_config())
    config.about.summary = "More than the cifar10 config's accuracy, in less time."
    config.model.update(position="sincos", patch_dropout=0.5)
    config.optimizer.update(learning_rate=8e-3, muon_momentum=0.9)
    config.schedule.all_patches_share = 0.2
    config.total_steps = 400
    return config


def _with_convolutions(dataset: str, length: str) -> ConfigDict:
    check_choice("conv", length, _LENGTHS)
    check_choice("dataset with conv", dataset, ("cifar10",))
    config = _with_muon(cifar10.get_config())
    config.about.summary = "A small ViT after three convolutions, which learns CIFAR-10 in a few epochs."
    config.model.update(conv_stem=(16, 48, 96), patch_size=1, depth=1, width=96, mlp_dim=192, num_heads=2)
    config.model.update(position="sincos", mirror=True)
    config.preprocess.update(mean=(0.47,) * 3, std=(0.25,) * 3)
    config.augment.padding = 2
    config.optimizer.update(learning_rate=2e-2, muon_momentum=0.8, clip_norm=None)
    config.objective.label_smoothing = 0.1
    config.update(batch_size=128, total_steps=400)
    if length == "long":
        config.model.update(depth=2, drop_path=0.25, skip_dropped=True)
        config.optimizer.weight_decay = 0.2
        config.total_steps = 1600
    return config


def _large(dataset: str) -> ConfigDict:
    """The learning rate and the weight decay stay the baseline's, since Muon's are on AdamW's scale."""
    config = _with_muon(big_vision_s16.get_config(dataset))
    config.epochs = 80
    config.augment.update(fast_randaugment=True, fast_decode=True)  # Stored runs of this recipe hold both.
    config.schedule.phases = (
        "0.3 image_size=57% augment.randaugment_magnitude=4",
        "0.3 image_size=71% augment.randaugment_magnitude=7",
        "0.2 model.patch_dropout=0.5",
    )
    return describe(
        config,
        f"big_vision's ViT-S/16 on {_datasets.DATASETS[dataset].title} with about half the FLOPs; not run at"
        " scale.",
        "big_vision_s16, with the changes that helped on CIFAR-10",
        assumed=[
            *("epochs", "optimizer.name", "optimizer.learning_rate", "optimizer.beta2"),
            *("schedule.decay", "schedule.warmup_share", "schedule.phases"),
        ],
    )
