"""Fine-tuning sized for a small folder on one device. `transfer` has the paper's full-size recipes."""

from ml_collections import ConfigDict

from vit_jax.configs.schema import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.about.summary = "Fine-tune pretrained weights on a small folder, on one device."
    config.about.source = "ViT's new head and resized positions; the other values are ours"
    config.about.assumed = (
        "batch_size",
        "image_size",
        "total_steps",
        "optimizer.name",
        "optimizer.learning_rate",
    )
    config.init_from = "hf:google/vit-base-patch16-224-in21k"
    config.model.name = None
    config.data.source = ""
    config.augment.update(crop="inception", min_area=0.5, flip=True)
    # Behind a zero head, the paper's SGD takes more steps to get going than a short run has.
    config.optimizer.update(learning_rate=1.5e-4, weight_decay=0.01, clip_norm=1.0)
    config.schedule.warmup_share = 0.1
    config.update(batch_size=16, total_steps=300, log_every=5, eval_every=None, checkpoint_minutes=5.0)
    config.keep_checkpoints = 2
    return config
