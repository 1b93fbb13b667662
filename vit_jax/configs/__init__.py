"""Configs: one file a recipe, each with a `get_config(**arguments)` that starts from `defaults()`."""

from vit_jax.configs.loading import as_json, is_sweep, load_config, names, set_value
from vit_jax.configs.schema import SECTIONS, defaults, read_section

__all__ = ["SECTIONS", "as_json", "defaults", "is_sweep", "load_config", "names", "read_section", "set_value"]
