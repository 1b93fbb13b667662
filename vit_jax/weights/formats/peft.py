"""Merges a LoRA adapter, as peft saves it, into the tensors of its base model."""

import logging
import re

import numpy as np

from vit_jax import storage
from vit_jax.errors import UserError
from vit_jax.weights import layout
from vit_jax.weights.files import folders, leftovers
from vit_jax.weights.files.folders import Settings
from vit_jax.weights.files.tensors import Tensors
from vit_jax.weights.files.unwrapping import Contents
from vit_jax.weights.formats import hf_families

log = logging.getLogger(__name__)

CONFIG = "adapter_config.json"
TENSOR_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# These are read, or show in the tensors, or act only in training. Any other that is on may change the result.
_SETTINGS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("init_lora_weights", "eva_config", "lora_dropout", "inference_mode", "runtime_config"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying", "vit_jax_export"),
}
_DOWN = ".lora_A.weight"
_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and the like also change the base model.


def check_supported(config: Settings, ignore: tuple[str, ...]) -> None:
    config.require(peft_type="LORA")
    if config.values.get("init_lora_weights", True) not in _STARTS:
        raise config.error("init_lora_weights", "changed the base model too; save `merge_and_unload()`")
    unknown = [key for key, value in config.values.items() if value and key not in {*_SETTINGS, *ignore}]
    leftovers.refuse(config.origin, unknown)


def base_of(config: Settings) -> str:
    name, revision = config.get("base_model_name_or_path", ""), config.get("revision", "")
    if name and storage.as_path(name).exists():
        return name
    if folders.looks_like_repo(name):
        return f"hf:{name}" + f"@{revision}" * bool(revision)
    raise config.error("base_model_name_or_path", "names no model. Add #base=WEIGHTS to the location")


def merge(base: Contents, tensors: Tensors, adapter: Settings, own: Settings | None) -> Settings | None:
    """Changes the base's tensors, and gives their config.json: the adapter's `own`, or else the base's."""
    log.info(f"Merging {tensors.origin} into {base.tensors.origin}.")
    saved = _merge(base, tensors, adapter)
    if not (config := own or base.config):
        return None
    values, head = dict(config.values), f"{base.architecture.head}.weight"
    for key in ("id2label", "label_names"):
        if head in saved and not (own and len(values.get(key) or ()) == base.tensors.rows(head)):
            values.pop(key, None)  # They named the classes of the head that has been replaced.
    if name := adapter.section("auto_mapping").get("base_model_class", ""):
        values["architectures"] = [name]
    return Settings(config.origin, values)


def _merge(base: Contents, adapter: Tensors, config: Settings) -> list[str]:
    """Gives the names of the tensors that the adapter holds whole."""
    tensors, known = base.tensors, base.architecture
    adapter.rename(r"^base_model\.model\.|\.base_layer(?=\.)", "")
    adapter.rename(r"(?<=lora_magnitude_vector)\.weight$", "")
    adapter.discard(rf"({known.unread})(\..*)?|.*\.(original_module|modules_to_save)\..*")
    homes = (*(f"{home}." for home in known.homes), tensors.prefix)
    home = next((home for home in homes if adapter.holds(home)), "")
    tensors.prefix = home  # The adapter's class decides how the head reads the tokens.

    def place(name: str) -> tuple[str, slice]:
        """The base's tensor, and the rows of it that belong to the adapter's."""
        for spelling in hf_families.spellings(name.removeprefix(home)):
            whole, index, count = layout.part_of(spelling)
            if whole in tensors:
                rows = len(tensors.arrays[whole]) // count
                return whole, slice(index * rows, (index + 1) * rows)
        return name.removeprefix(home), slice(None)

    def update(name: str, change: np.ndarray, lengths: np.ndarray | None = None) -> None:
        whole, rows = place(name)
        if whole not in tensors or tensors.arrays[whole][rows].size != change.size:
            raise UserError(f"{adapter.origin} adapts {name}, but {tensors.origin} has no such tensor.")
        array = np.array(tensors.take(whole, tensors.arrays[whole].shape))
        merged = array[rows].reshape(len(change), -1) + change.reshape(len(change), -1)
        if lengths is not None:  # DoRA learns the length of each output's weights.
            merged *= lengths.reshape(-1, 1) / np.linalg.norm(merged, axis=1, keepdims=True)
        array[rows] = merged.reshape(array[rows].shape)
        tensors.arrays[whole] = array

    saved = [name for name in adapter.arrays if ".lora_" not in name]  # Whole modules, and trained biases.
    for name in saved:
        whole, rows = place(name)
        array = adapter.arrays.pop(name)
        if whole in tensors and tensors.arrays[whole][rows].shape != tensors.arrays[whole].shape:
            tensors.arrays[whole] = np.array(tensors.arrays[whole])
            tensors.arrays[whole][rows] = array
        else:
            tensors.arrays[whole] = array
    for module in [name.removesuffix(_DOWN) for name in adapter.arrays if name.endswith(_DOWN)]:
        down = adapter.take(module + _DOWN, adapter.arrays[module + _DOWN].shape)
        outputs, rank = adapter.rows(f"{module}.lora_B.weight"), len(down)
        scale = _alpha(config, module) / (rank**0.5 if config.get("use_rslora", False) else rank)
        up = scale * adapter.take(f"{module}.lora_B.weight", (outputs, rank)).reshape(outputs, rank)
        is_dora = config.get("use_dora", False)
        lengths = adapter.take(f"{module}.lora_magnitude_vector", (outputs,)) if is_dora else None
        update(f"{module}.weight", up @ down.reshape(rank, -1), lengths)
        if f"{module}.lora_B.bias" in adapter:
            update(f"{module}.bias", scale * adapter.take(f"{module}.lora_B.bias", (outputs,)))
    adapter.check_only(())
    return saved


def _alpha(config: Settings, module: str) -> float:
    """The first pattern that matches the end of the module's name has its own."""
    patterns = config.section("alpha_pattern")
    try:
        own = next((key for key in patterns.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
    except re.error:
        raise config.error("alpha_pattern", "has a pattern that is not valid") from None
    return config.get("lora_alpha", 8.0) if own is None else patterns.get(own, 8.0)
