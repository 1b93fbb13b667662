"""DINOv2's short pre-training."""

from ml_collections import ConfigDict

from vit_jax.configs import _datasets, dino
from vit_jax.settings.provenance import describe

VARIANTS = ("model=L/16", "model=S/14", "dataset=own")


def get_config(model: str = "L/16", dataset: str = "imagenet") -> ConfigDict:
    """`dataset=own` is for any `data.source`, with or without labels."""
    config = dino.get_config(model, dataset=dataset)
    config.update(batch_size=2048, epochs=None, total_steps=125_000)
    config.model.update(layer_scale=True, drop_path=0.3, skip_dropped=True, position_resize="bicubic_offset")
    config.objective.update(name="dinov2", learn_prototype_lengths=True)
    config.augment.min_area = 0.32
    config.schedule.update(warmup_epochs=None, warmup_share=0.1)
    # The rate goes with the square root of the batch.
    config.optimizer.learning_rate = 4e-3 * (config.get_ref("batch_size") / 1024) ** 0.5
    config.optimizer.update(reference_batch=None, clip_each=False, layer_decay=0.9)
    config.optimizer.rate_multipliers = ("patch_embedding=0.2",)
    config.optimizer.decay_on = (*config.optimizer.decay_on, "mask_token")
    return describe(
        config,
        f"Self-supervised pre-training of {model} with DINOv2 on {_datasets.DATASETS[dataset].title}.",
        "The defaults of DINOv2's ssl_default_config.yaml",
        # DINOv2 drops every block at one rate, clips the head apart, and decays the mask token's rate.
        assumed=["model.init", "model.drop_path", "optimizer.clip_norm", "optimizer.layer_decay"],
    )
