"""Goes on with a released backbone's self-supervised training, on your own images. They need no labels."""

from ml_collections import ConfigDict

from vit_jax.configs import dino
from vit_jax.errors import check_choice
from vit_jax.settings.schema import defaults

_WEIGHTS = dict.fromkeys(("dinov2", "dino"), "hf:facebook/dinov2-small") | {"mae": "hf:facebook/vit-mae-base"}
VARIANTS = (*(f"objective={name}" for name in _WEIGHTS), "lora=True", "cpu=True")


def get_config(objective: str = "auto", lora: bool = False, cpu: bool = False) -> ConfigDict:
    """`auto` is `dinov2`, but a run that has begun with `dino` keeps it.

    `lora` trains adapters in place of the backbone. `cpu` is a short run on small crops.
    """
    check_choice("objective", objective, ("auto", *_WEIGHTS))
    config, shown = defaults(), "|".join(_WEIGHTS) if objective == "auto" else objective
    objective = "dinov2" if objective == "auto" else objective
    config.about.summary = f"Adapt a pretrained backbone to unlabelled images; objective={shown}."
    config.model.name = None
    config.data.update(source="", cache_photos=True)
    config.update(init_from=_WEIGHTS[objective], batch_size=32, total_steps=1000, eval_every=None)
    config.update(log_every=10, keep_checkpoints=2)
    config.execution.dtype = "fastest"
    rate = 3e-4 if lora else 2e-5
    config.optimizer.update(learning_rate=rate, weight_decay=0.04)
    config.schedule.warmup_share = 0.1
    config.monitor.update(queue_size=4096, every=100, queries=512, neighbours=20)
    if lora:
        config.model.update(lora_rank=8, lora_on=("query", "key", "value", "out", "mlp"))
    if objective == "mae":
        config.augment.update(crop="inception", min_area=0.2, flip=True)
        config.objective.update(name="mae", normalise_targets=False)  # As the released decoder was trained.
        config.optimizer.beta2 = 0.95
    else:
        dino.use_dino(config)
        # The head is new. It learns alone at first, and faster, so that its noise does not undo the backbone.
        config.objective.update(name=objective, prototypes=4096, local_views=4)
        config.objective.update(momentum=0.99, freeze_backbone_share=0.2)
        config.optimizer.update(layer_decay=0.9, rate_multipliers=(f"projector={5e-4 / rate:g}",))
    if objective == "dinov2":
        config.objective.koleo_weight = 0.3  # Images of one kind fill only a corner of the released features.
    if cpu:
        config.update(batch_size=16, total_steps=80)
        config.monitor.queue_size = 0
        # Small parts in small crops show things at the scale that evaluation does.
        config.augment.update(size=112, min_area=0.1, max_area=0.6)
    if cpu and objective != "mae":
        # The teacher has few steps in which to follow. Colours are kept, since they often tell classes apart.
        config.objective.update(momentum=0.9, centre_momentum=0.7, freeze_backbone_share=0.1, local_views=0)
        config.objective.update(blur=(0.0, 0.0), solarise=(0.0, 0.0))
        config.augment.update(greyscale=0.0, jitter_strength=(0.4, 0.4, 0.2, 0.02))
    return config
