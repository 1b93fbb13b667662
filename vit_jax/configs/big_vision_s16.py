"""big_vision's plain ViT-S/16 baseline: ImageNet in 90 epochs."""

from ml_collections import ConfigDict

from vit_jax.configs import _datasets
from vit_jax.settings.loading import set_value
from vit_jax.settings.provenance import describe
from vit_jax.settings.schema import defaults

_RATE = 1e-3
_DECAY_A_STEP = 1e-4  # big_vision's `wd`, which unlike AdamW's is not multiplied by the learning rate.


def get_config(dataset: str = "imagenet") -> ConfigDict:
    config = defaults()
    data = _datasets.use(config, dataset, ("imagenet", "own"))
    config.update(batch_size=1024, epochs=90, eval_every=2500)
    for name, value in _datasets.development_split(dataset).items():
        set_value(config, name, value)
    config.model.update(
        name="S/16", pool="mean", position="sincos_big_vision", pre_logits=384, init="big_vision"
    )
    _datasets.usual_crops(config, min_area=0.05)
    config.preprocess.interpolation = "area"
    config.augment.update(randaugment_ops=2, randaugment_magnitude=10.0, mixup=0.2)
    config.optimizer.update(
        learning_rate=_RATE, weight_decay=_DECAY_A_STEP / _RATE, clip_norm=1.0, momentum_dtype="bfloat16"
    )
    config.schedule.warmup_steps = 10_000
    return describe(
        config,
        f"big_vision's 90-epoch ViT-S/16 on {data.title}.",
        "big_vision's configs/vit_s16_i1k.py",
        published="76.5% on ImageNet (big_vision)" if dataset == "imagenet" else "",
    )
