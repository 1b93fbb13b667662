"""Takes one model out of all that a file holds, with its head, and accounts for every other tensor."""

import collections
import dataclasses
import logging
import math
import re
from collections.abc import Iterable

import numpy as np

from vit_jax.errors import UserError
from vit_jax.weights.files import leftovers, places
from vit_jax.weights.files.folders import Settings
from vit_jax.weights.files.places import Architecture, Place
from vit_jax.weights.files.tensors import Listing, Tensors, dotted, has_word, parts, shared_start, some
from vit_jax.weights.position_tables import Size
from vit_jax.weights.seen import Seen

log = logging.getLogger(__name__)

_NOT_HEADS = "proj|projector|projection|predictor|decoder|embed|embedding|neck|adapter|discriminator"
# The layers above one of a self-supervised pair served only the pre-training.
_TWINS = r"teacher|student|(base|momentum|online|target)_encoder|encoder_[qk]"
_NEVER_USED = re.compile(
    r"(.*\.)?(num_batches_tracked|total_ops|total_params|embeddings\.(mask_token|position_ids))"
)
_MASK_TOKENS = ("embeddings.mask_token", "mask_token")
_PROBE_EPS = 1e-6  # Of the BatchNorm in MAE's linear probe.


@dataclasses.dataclass(frozen=True)
class Contents:
    """A model's tensors, and all that a format's reader has to go by."""

    tensors: Tensors  # Under their library's own names.
    architecture: Architecture
    entries: leftovers.Entries
    unplaced: list[str]  # Layers outside the model. A file does not say how they are joined to it.
    mask_token: np.ndarray | None = None  # What stood in for a hidden patch in pre-training.
    # What the files beside them state.
    config: Settings | None = None
    processor: Settings | None = None
    seen: Seen | None = None
    # What the user states.
    num_heads: int | None = None
    size: Size | None = None


def unwrap(listing: Listing, origin: str, key: str = "", ignore: Iterable[str] = ()) -> Contents:
    """The file's model, or the one that `key` names. Whatever lies under `ignore` counts as absent."""
    kept = {name: x for name, x in listing.tensors.items() if not leftovers.is_under(name, ignore)}
    whole, listing = listing, dataclasses.replace(listing, tensors=kept)
    if any("lora_A" in parts(name) for name in kept):
        raise UserError(
            f"{origin} holds LoRA's matrices, but not their scale. Give the folder that peft's"
            " `save_pretrained` writes, or save the model after `merge_and_unload()`."
        )
    if not (found := places.find(listing)):
        raise _unknown(origin, kept)
    model = _Model(listing, places.choose(listing, found, key, origin), found, origin, key)
    tensors, unplaced = model.take()
    state_dicts = {kept[place.prefix + place.architecture.first].wrapper for place in found}
    entries = leftovers.entries(whole, model.wrapper, state_dicts, ignore)
    token = next((kept[name] for own in _MASK_TOKENS if (name := model.place.prefix + own) in kept), None)
    return Contents(tensors, model.known, entries, unplaced, token.read() if token else None)


def _unknown(origin: str, names: Iterable[str]) -> UserError:
    if any("._parameters." in name for name in names):
        return UserError(
            f"{origin} holds a whole pickled module, which only its own code can run. Save "
            "`model.state_dict()` instead."
        )
    shown = some(sorted(names, key=lambda name: (has_word(name, leftovers.TRAINING), name)), 4)
    return UserError(
        f"{origin} is not a model that vit-jax knows, or only a part of one: it holds"
        f" {shown or 'no tensors'}. docs/weights.md lists the ViTs and ResNets that can be read."
    )


class _Model:
    def __init__(self, listing: Listing, place: Place, found: list[Place], origin: str, key: str) -> None:
        self.stored, self.place, self.origin = listing.tensors, place, origin
        self.known = known = place.architecture
        self.wrapper = self.stored[place.prefix + known.first].wrapper
        inside = places.names_in(listing, place, found)
        # Their library's name, to the file's.
        self.names = {name.removeprefix(place.prefix): name for name in inside if not self._is_spare(name)}
        # What may act on the outputs, though the architecture has no place for it.
        self.extra = [self.names.pop(name) for name in self._replaced_head()]
        others = [other for other in found if other != place]
        theirs = {name for other in others for name in places.names_in(listing, other, found)}
        for name in sorted(self.stored.keys() - {*inside, *theirs}):
            start, wrapper = shared_start(name, place.prefix), self.stored[name].wrapper
            nearest = max((len(shared_start(name, other.prefix)) for other in others), default=0)
            is_entry = wrapper != self.wrapper and self.wrapper.startswith(wrapper)  # As an epoch is.
            if len(start) < nearest or is_entry or self._is_spare(name):
                continue
            rest = name.removeprefix(place.owner or "")
            is_owned = place.owner is not None and name.startswith(place.owner)
            module = re.split(r"[./]", rest)[0] if is_owned else "."
            if module in known.beside or (is_owned and known.head and rest.rpartition(".")[0] == known.head):
                self.names[rest] = name
            elif not re.fullmatch(known.unread, module) and dotted(key) in dotted(start):
                self.extra.append(name)

    def _is_spare(self, name: str) -> bool:
        """Whether a tensor belongs to the training, and so cannot change the outputs."""
        stored, rest = self.stored[name], name.removeprefix(shared_start(name, self.place.prefix))
        in_model = name.startswith(self.place.prefix) and stored.wrapper == self.wrapper
        is_number = math.prod(stored.shape) == 1 and not name.endswith(".bias")
        words = leftovers.HARMLESS if is_number else leftovers.TRAINING
        if stored.wrapper != self.wrapper:
            words += f"|{leftovers.SETTINGS}"
        is_state = (is_number or not in_model) and has_word(re.split(r"[./]", rest)[0], words)
        return is_state or bool(_NEVER_USED.fullmatch(name))

    def _replaced_head(self) -> list[str]:
        """The tensors of a module that was put in the classifier's place, such as an MLP."""
        head = self.known.head
        names = [name for name in self.names if head and parts(name)[:1] == parts(head)[:1]]
        usual = (f"{head}.", "heads.pre_logits.")
        return [] if all(re.sub(r"[^.]*$", "", name) in usual for name in names) else names

    def take(self) -> tuple[Tensors, list[str]]:
        """A file cannot say how its layers are joined. So only a lone linear layer is taken for a head."""
        layers: dict[str, list[str]] = collections.defaultdict(list)
        for name in self.extra:
            layers[shared_start(name).rstrip("./")].append(name)
        layers = {layer: names for layer, names in layers.items() if any(map(self._is_weight, names))}
        is_twin = has_word(self.place.prefix, _TWINS) and f"{self.known.head}.weight" not in self.names
        placed = {name for names in layers.values() for name in names}
        if not (is_twin and layers):
            leftovers.refuse(self.origin, [name for name in self.extra if name not in placed])
        if spare := self.stored.keys() - {*self.names.values(), *self.extra}:
            self._log_dropped(spare)
        arrays = {name: self.stored[in_file].read() for name, in_file in self.names.items()}
        tensors = Tensors(self.origin, arrays, self.place.prefix, self.names)
        if self._take_head(tensors, layers) or is_twin:
            return tensors, []
        return tensors, sorted(layers)

    def _is_weight(self, name: str) -> bool:
        """A loss's class weights are no layer's."""
        leaf, is_matrix = name.removeprefix(shared_start(name)), len(self.stored[name].shape) in (2, 4)
        return leaf in ("bias", "running_mean") or (is_matrix and leaf.startswith(("weight", "kernel")))

    def _take_head(self, tensors: Tensors, layers: dict[str, list[str]]) -> bool:
        head, weights = self.known.head, [layer for layer in layers if f"{layer}.weight" in self.stored]
        if len(weights) != 1 or f"{head}.weight" in tensors:
            return False
        layer, own = weights[0], self.place.prefix + head.partition(".")[0]
        shape, norm = self.stored[f"{layer}.weight"].shape, f"{own}.0"
        is_probe = [*layers] == [norm, f"{own}.1"] and layer != norm
        own_name = layer.removeprefix(shared_start(layer, self.place.prefix))
        is_linear = len(shape) > 1 and math.prod(shape[2:]) == 1 and not has_word(own_name, _NOT_HEADS)
        if not is_linear or not (len(layers) == 1 or is_probe):
            return False
        found = Tensors(
            self.origin, {name: self.stored[name].read() for xs in layers.values() for name in xs}
        )
        kernel = found.take(f"{layer}.weight", shape).reshape(shape[:2])
        bias = found.take(f"{layer}.bias", shape[:1]) if f"{layer}.bias" in found else 0 * kernel[:, 0]
        if is_probe:  # Its BatchNorm has no scale, and folds into the layer.
            mean, variance = (found.take(f"{norm}.running_{x}", shape[1:2]) for x in ("mean", "var"))
            kernel = kernel / np.sqrt(variance + _PROBE_EPS)
            bias = bias - kernel @ mean
        leftovers.refuse(self.origin, list(found.arrays))
        if f"{layer}.".startswith(f"{own}."):  # In the classifier's place, it gets the library's pooling.
            tensors.arrays |= {f"{head}.weight": kernel, f"{head}.bias": bias}
        else:
            tensors.users_head = layer, {"kernel": np.ascontiguousarray(kernel.T), "bias": bias.ravel()}
        return True

    def _log_dropped(self, names: Iterable[str]) -> None:
        """Grouped by the first part in which a name leaves the model's prefix."""
        groups = collections.defaultdict(list)
        for name in sorted(name for name in names if not name.endswith("mask_token")):  # Every DINOv2's.
            start = shared_start(name, self.place.prefix)
            if name.startswith(self.place.prefix) and _NEVER_USED.fullmatch(name):
                groups[f"*.{parts(name)[-1]}"].append(name)
            else:
                groups[start + re.sub(r"([./]).*", r"\1*", name.removeprefix(start))].append(name)
        if shown := [f"{group} ({len(xs)} tensors)" if xs[1:] else xs[0] for group, xs in groups.items()]:
            log.info(f"Dropped from {self.origin}, as no part of the model: {some(shown, 12)}.")
