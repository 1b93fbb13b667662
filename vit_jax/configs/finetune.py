"""Fine-tuning sized for a small folder on one device. `transfer` has the paper's full-size recipes."""

from ml_collections import ConfigDict

from vit_jax.settings.schema import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.about.summary = "Fine-tune pretrained weights on a small folder, on one device."
    config.about.source = "ViT, Table 4, with a smaller batch, resolution and run"
    config.about.assumed = (
        "batch_size",
        "image_size",
        "total_steps",
        "optimizer.learning_rate",
        "augment.min_area",
    )
    config.init_from = "hf:google/vit-base-patch16-224-in21k"
    config.model.name = None
    config.data.source = ""
    config.augment.update(crop="inception", min_area=0.5, flip=True)
    config.optimizer.update(name="sgd", learning_rate=0.02, clip_norm=1.0)
    config.schedule.warmup_share = 0.1
    config.update(batch_size=16, total_steps=300, log_every=5, eval_every=None, checkpoint_minutes=5.0)
    config.keep_checkpoints = 2
    return config
