"""Every installed config, variant and sweep trial."""

import functools

from vit_jax import configs
from vit_jax.settings import sweep_format

VARIANTS = [text for name in configs.names() for text in dict.fromkeys([name, *configs.variants(name)])]
load = functools.cache(configs.load_config)


@functools.cache
def runs(text):
    """The config itself, or a sweep's trials."""
    config = load(text)
    return [trial.config for trial in sweep_format.expand(config)] if configs.is_sweep(config) else [config]
