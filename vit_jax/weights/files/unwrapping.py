"""Takes one model out of all that a file holds, with its head, and logs what is left behind."""

import collections
import logging
import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from vit_jax.weights.files import places
from vit_jax.weights.files.places import Place
from vit_jax.weights.files.tensors import Listing, Tensors, dotted, has_word, parts, shared_start

log = logging.getLogger(__name__)

# Words in names. They decide whether a dropped tensor is a note or a warning, and whether it may be a head.
_TRAINERS = f"{places.OPTIMIZER}|schedulers?|loss(es)?|criterion|rng|callbacks|loops"
_COUNTERS = "epoch|steps?|acc|accuracy|metrics?|score|averaged|initted"
_HEADS = "heads?|fc|classifier|linear|logits"
_NOT_HEADS = "proj|projector|projection|predictor|decoder|embed|embedding|neck|adapter|discriminator"
_NEVER_USED = re.compile(
    r"(.*\.)?(num_batches_tracked|total_ops|total_params|embeddings\.(mask_token|position_ids))"
)
_LONGEST_LIST = 12


def unwrap(listing: Listing, origin: str, key: str = "") -> tuple[Tensors, dict[str, Any]]:
    """The model's tensors under their library's own names, and the strings that were saved around it.

    Among the strings, `wrapper` is the key under which the file keeps its weights.
    """
    wrappers = {stored.wrapper for stored in listing.tensors.values()}
    usual = next((wrapper for wrapper in ("state_dict.", "model.") if wrapper in wrappers), "")
    if found := places.find(listing):
        place = places.choose(listing, found, key, origin)
        tensors = _Model(listing, place, found, origin, key).take()
        usual = usual or listing.tensors[place.prefix + place.architecture.first].wrapper
    else:  # The reader, or its caller, says what is wrong.
        names = [name for name in listing.tensors if name.startswith(usual)]
        names = [name for name in names if not has_word(name, places.OPTIMIZER)] or names
        tensors = Tensors(
            origin, {name.removeprefix(usual): listing.tensors[name].read() for name in names}, usual
        )
    around = {
        name: text for name, text in listing.strings.items() if tensors.prefix.startswith(shared_start(name))
    }
    extras = {name.removeprefix(shared_start(name)): text for name, text in around.items()}
    return tensors, {**extras, "wrapper": usual.rstrip(".")}


class _Model:
    def __init__(self, listing: Listing, place: Place, found: list[Place], origin: str, key: str) -> None:
        self.stored, self.place, self.origin, self.key = listing.tensors, place, origin, key
        self.known = known = place.architecture
        self.wrapper = self.stored[place.prefix + known.first].wrapper
        inside = places.names_in(listing, place, found)
        # Their library's name, to the file's.
        self.names = {name.removeprefix(place.prefix): name for name in inside if not self._is_spare(name)}
        self.is_native = place.owner is not None
        self.head = (place.prefix if place.owner is None else place.owner) + known.head
        # What may act on the outputs, though the architecture has no place for it.
        self.extra = [self.names.pop(name) for name in self._replaced_head()]
        others = [other for other in found if other != place]
        theirs = {name for other in others for name in places.names_in(listing, other, found)}
        for name in self.stored.keys() - {*inside, *theirs}:
            nearest = max((len(shared_start(name, other.prefix)) for other in others), default=0)
            if len(shared_start(name, place.prefix)) < nearest or self._is_spare(name):
                continue
            in_owner = place.owner is not None and name.startswith(place.owner)
            rest = name.removeprefix(place.owner or "")
            module = re.split(r"[./]", rest)[0] if in_owner else None
            if module in known.beside:
                self.names[rest] = name
            elif not (module and re.fullmatch(known.unread, module)):
                self.extra.append(name)

    def _is_spare(self, name: str) -> bool:
        """Whether a tensor belongs to the training, and so cannot change the outputs."""
        stored, rest = self.stored[name], name.removeprefix(shared_start(name, self.place.prefix))
        in_model = name.startswith(self.place.prefix) and stored.wrapper == self.wrapper
        is_number = math.prod(stored.shape) == 1 and not name.endswith(".bias")
        words = f"{_TRAINERS}|{_COUNTERS}" if is_number else _TRAINERS
        is_state = (is_number or not in_model) and has_word(re.split(r"[./]", rest)[0], words)
        return is_state or bool(_NEVER_USED.fullmatch(name))

    def _replaced_head(self) -> list[str]:
        """The tensors of a module that was put in the classifier's place, such as an MLP."""
        if not (head := self.known.head):
            return []
        names = [name for name in self.names if parts(name)[:1] == parts(head)[:1]]
        usual = (f"{head}.", "heads.pre_logits.")
        return [] if all(re.sub(r"[^.]*$", "", name) in usual for name in names) else names

    def take(self) -> Tensors:
        made = self._settle_head() if self.known.head else {}
        self._log_dropped()
        arrays = {name: self.stored[in_file].read() for name, in_file in self.names.items()}
        return Tensors(self.origin, made | arrays, self.place.prefix, self.names)

    def _layers(self) -> list[str]:
        """The extra modules that have weights. A loss's class weights are not one."""
        layers = sorted(
            {
                module
                for name in self.extra
                for module, _, leaf in [name.rpartition(".")]
                if leaf in ("bias", "running_mean")
                or (leaf.startswith("weight") and len(self.stored[name].shape) > 1)
            }
        )
        wrappers = {name.rpartition(".")[0]: self.stored[name].wrapper for name in self.extra}
        together = [layer for layer in layers if wrappers[layer] == self.wrapper]
        # A dict of its own is another network, unless it is the head that this one lacks.
        is_headless = f"{self.known.head}.weight" not in self.names
        return together or [layer for layer in layers if is_headless and has_word(layer, _HEADS)]

    def _settle_head(self) -> dict[str, np.ndarray]:
        """A file cannot say how its layers are joined. So only a lone linear layer is taken for a head."""
        layers, head = self._layers(), self.known.head
        around, has_own = layers + self._loose(layers), self.is_native and self.head in layers
        if has_own and (len(around) == 1 or self._is_asked_for(self.head, around)):
            self._take_head(self.head)
        elif f"{head}.weight" in self.names:
            if around and not self._is_asked_for(self.place.prefix, around):
                self.extra += [
                    self.names.pop(name) for name in list(self.names) if name.startswith(f"{head}.")
                ]
                self._warn_of_no_head(around, self.place.key)
        elif len(layers) == 1 and not has_own and self._could_be_head(layers[0]):
            log.warning(
                f"Taking the linear layer {layers[0]!r} of {self.origin} as the head, on the backbone's"
                " pooled features. If your model does more between the two, its predictions differ."
            )
            self._take_head(layers[0])
            return {f"{head}.bias": np.zeros(self.stored[f"{layers[0]}.weight"].shape[0], np.float32)}
        elif layers:
            self._warn_of_no_head(around, self.place.key if has_own else "")
        return {}

    def _loose(self, layers: list[str]) -> list[str]:
        """The model's extra tensors outside its layers. A temperature or a mean changes what a head gives."""
        return sorted(
            name
            for name in self.extra
            if self.stored[name].wrapper == self.wrapper and name.rpartition(".")[0] not in layers
        )

    def _is_asked_for(self, module: str, around: list[str]) -> bool:
        """Whether the user's key leads into the model, and so leaves what is `around` it out."""
        starts = [shared_start(f"{name}.", self.place.prefix) for name in around if name != module]
        return bool(self.key) and not any(dotted(self.key) in dotted(start) for start in starts)

    def _could_be_head(self, layer: str) -> bool:
        shapes = [self.stored[name].shape for name in self.names.values()]
        first = self.stored[self.place.prefix + self.known.first].shape
        if "visual_projection.weight" in self.names:
            width = self.stored[self.names["visual_projection.weight"]].shape[0]
        elif self.known.is_transformer:
            width = first[-1] if self.known.library == "torchvision" else first[0]
        else:
            width = max((shape[0] for shape in shapes if len(shape) == 4), default=0)
        weight = self.stored.get(f"{layer}.weight")
        own_name = layer.removeprefix(shared_start(layer, self.place.prefix))
        # With a pooler, the head may read either its output or the class token.
        is_plain = "pooler.dense.weight" not in self.names and not has_word(own_name, _NOT_HEADS)
        return is_plain and weight is not None and weight.shape[1:] in ((width,), (width, 1, 1))

    def _take_head(self, layer: str) -> None:
        for leaf in ("weight", "bias"):
            if (name := f"{layer}.{leaf}") in self.extra:
                self.extra.remove(name)
                self.names[f"{self.known.head}.{leaf}"] = name

    def _warn_of_no_head(self, layers: list[str], key: str) -> None:
        cure = f" To use the backbone's own head, add #{key} to the location." if key else ""
        log.warning(
            f"{self.origin} does not say how {_shortened(layers)} and the backbone are joined, so it is read"
            f" without a head. It can be fine-tuned and gives features.{cure}"
        )

    def _log_dropped(self) -> None:
        left = self.stored.keys() - {*self.names.values(), *self.extra}
        if spare := {name for name in left if not name.endswith("mask_token")}:  # Every DINOv2 has one.
            log.info(f"Dropped from {self.origin}, as no part of the model: {self._grouped(spare)}.")
        if self.extra:
            log.warning(
                f"Dropped from {self.origin}: {self._grouped(self.extra)}. If your model uses them, its"
                " outputs differ from those of vit-jax."
            )

    def _grouped(self, names: Iterable[str]) -> str:
        """By the first part in which a name leaves the model's prefix."""
        groups = collections.defaultdict(list)
        for name in sorted(names):
            start = shared_start(name, self.place.prefix)
            if name.startswith(self.place.prefix) and _NEVER_USED.fullmatch(name):
                groups[f"*.{parts(name)[-1]}"].append(name)
            else:
                groups[start + re.sub(r"([./]).*", r"\1*", name.removeprefix(start))].append(name)
        return _shortened(
            [f"{group} ({len(xs)} tensors)" if xs[1:] else xs[0] for group, xs in groups.items()]
        )


def _shortened(items: list[str]) -> str:
    more = f" and {len(items) - _LONGEST_LIST} more" if len(items) > _LONGEST_LIST else ""
    return ", ".join(items[:_LONGEST_LIST]) + more
