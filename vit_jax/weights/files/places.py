"""Finds where in a file the models of known architectures lie, and chooses one."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator

from vit_jax.errors import UserError
from vit_jax.weights.files.leftovers import OPTIMIZER
from vit_jax.weights.files.tensors import Listing, dotted, has_word, parts, shared_start

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Architecture:
    library: str
    family: str
    first: str  # A tensor that it always has.
    blocks: tuple[str, ...]  # How the names of its blocks start.
    head: str = ""  # Its classifier. Only PyTorch's users replace one, so Flax's are left out.
    homes: tuple[str, ...] = ()  # The attributes in which its library's larger classes keep it.
    beside: tuple[str, ...] = ()  # Those classes' layers that its reader takes, apart from the head.
    unread: str = ""  # A pattern for their parts that have no effect on an image's features.


_TEXT = (  # The rest of an open_clip model.
    "text|transformer|token_embedding|positional_embedding|ln_final|text_projection|attn_mask|logit_(scale|bias)"
    "|input_resolution|context_length|vocab_size"
)
_hf = functools.partial(Architecture, "hf", head="classifier")
_hf_resnet = functools.partial(_hf, blocks=("encoder.stages.",), head="classifier.1")
ARCHITECTURES = (
    Architecture("google", "vit", "embedding/kernel", ("Transformer/",), homes=("img",), unread="txt|t|b"),
    Architecture(
        "timm", "vit", "patch_embed.proj.weight", ("blocks.",), "head", ("visual.trunk",), ("visual",), _TEXT
    ),
    Architecture(
        "open_clip", "vit", "conv1.weight", ("transformer.resblocks.",), "head", ("visual",), (), _TEXT
    ),
    Architecture("timm", "bit", "stem.conv.weight", ("stages.0.blocks.0.conv1.",), "head.fc"),
    Architecture("timm", "resnet", "conv1.weight", ("layer1.0.",), "fc"),
    Architecture("torchvision", "vit", "class_token", ("encoder.layers.encoder_layer_",), "heads.head"),
    _hf(
        "vit",
        "embeddings.patch_embeddings.projection.weight",
        ("encoder.layer.", "layers."),
        homes=("vit", "deit", "dinov2", "dinov2_with_registers"),
        beside=("cls_classifier", "distillation_classifier", "decoder"),
    ),
    _hf("dinov3_vit", "embeddings.patch_embeddings.weight", ("layer.", "model.layer.")),
    _hf(
        "clip",  # SigLIP has the same names.
        "embeddings.patch_embedding.weight",
        ("encoder.layers.",),
        homes=("vision_model",),
        beside=("visual_projection",),
        unread="text_model|text_projection|logit_scale|logit_bias",
    ),
    _hf_resnet("bit", "embedder.convolution.weight", homes=("bit",)),
    _hf_resnet("resnet", "embedder.embedder.convolution.weight", homes=("resnet",)),
    Architecture("google", "bit", "resnet/group_norm/gamma", ("resnet/block",)),
)
HYBRID_STEM = "patch_embed.backbone."  # A BiT that is part of a timm ViT, and no model of its own.


@dataclasses.dataclass(frozen=True)
class Place:
    prefix: str
    architecture: Architecture

    @property
    def key(self) -> str:
        """What follows the # to choose it."""
        return self.prefix.rstrip("./") or "."

    @property
    def owner(self) -> str | None:
        """The prefix of the library's larger class, if the model lies in one."""
        homes = (home for home in self.architecture.homes if dotted(self.prefix).endswith(dotted(home)))
        return next((self.prefix[: -len(home) - 1] for home in homes), None)


def find(listing: Listing) -> list[Place]:
    return [
        Place(prefix, known)
        for name in listing.tensors
        for known in ARCHITECTURES
        if (prefix := name.removesuffix(known.first)) != name
        and not prefix.endswith(HYBRID_STEM)
        and any(other.startswith(prefix + block) for block in known.blocks for other in listing.tensors)
    ]


def choose(listing: Listing, places: list[Place], key: str, origin: str) -> Place:
    """The model that `key` names, or the only one, or the customary one."""
    left, reason = _named(places, key, origin) if key else places, "as asked"
    while len(left) > 1:
        fewer = ((liked, why) for liked, why in _customs(listing, left) if 0 < len(liked) < len(left))
        if not (narrowed := next(fewer, None)):
            raise UserError(
                f"{origin} holds {len(left)} models, and none is the customary one. Choose by adding its key"
                f" to the location: {_choices(left)}, as in {origin}#{left[0].key}."
            )
        left, reason = narrowed
    chosen = left[0]
    if others := [place for place in places if place != chosen and not _is_optimizer_state(place.prefix)]:
        log.log(
            logging.INFO if key else logging.WARNING,
            f"{origin} holds {len(others) + 1} models. Taking {chosen.key!r}, {reason}. For another, add"
            f" {_choices(others)} to the location.",
        )
    elif chosen.prefix.rstrip(".") not in ("", *chosen.architecture.homes):
        log.info(f"Taking the model under {chosen.key!r} in {origin}.")
    return chosen


def _choices(places: list[Place]) -> str:
    return " or ".join(f"#{place.key}" for place in places)


def _named(places: list[Place], key: str, origin: str) -> list[Place]:
    """`key` is a model's whole prefix, or else its start, or else any parts in a row."""
    for matches in (str.__eq__, str.startswith, str.__contains__):
        if named := [place for place in places if matches(dotted(place.prefix), dotted(key))]:
            return named
    raise UserError(f"{origin} has no model under {key!r}. It has {_choices(places)}.")


def _is_optimizer_state(prefix: str) -> bool:
    """Flax's moments have the model's own names. Its old optimizers kept the model itself as `target`."""
    return has_word(prefix, OPTIMIZER) and not has_word(prefix, "target")


def _customs(listing: Listing, places: list[Place]) -> Iterator[tuple[list[Place], str]]:
    """The models that each custom would take, the strongest custom first."""
    common = shared_start(*(place.prefix for place in places))

    def where(test: Callable[[str], object]) -> list[Place]:
        return [place for place in places if test(place.prefix.removeprefix(common))]

    def under(key: str) -> list[Place]:
        return where(lambda rest: parts(rest)[:1] == [key])

    def pair(words: str, other_words: str) -> list[Place]:
        is_pair = where(lambda rest: has_word(rest, f"{words}|{other_words}")) == places
        return where(lambda rest: has_word(rest, words)) if is_pair else []

    def if_twin(liked: list[Place]) -> list[Place]:
        """An average has the shapes of the model that it follows. A distilled student need not."""
        shapes = [_shapes(listing, place, places) for place in places]
        return liked if len(liked) == 1 and shapes.count(shapes[places.index(liked[0])]) > 1 else []

    yield where(lambda rest: not _is_optimizer_state(common + rest)), "which is not an optimizer's state"
    yield pair("base|online|q|query", "momentum|target|k|key"), "the online encoder, as MoCo and BYOL do"
    yield if_twin(pair("teacher", "student")), "the teacher, as DINO does"
    for liked in (under("state_dict_ema"), under("model_ema"), where(lambda rest: has_word(rest, "ema"))):
        yield if_twin(liked), "the EMA weights, as timm does"
    for key in ("state_dict", "model"):
        yield under(key), "which is the usual key"
    yield where(lambda rest: not rest), "which is outermost"
    yield under("params"), "which is the usual key"


def _shapes(listing: Listing, place: Place, places: list[Place]) -> dict[str, tuple[int, ...]]:
    return {
        name.removeprefix(place.prefix): listing.tensors[name].shape
        for name in names_in(listing, place, places)
        if listing.tensors[name].shape  # Counters differ.
    }


def names_in(listing: Listing, place: Place, places: list[Place]) -> list[str]:
    """The tensors under a place, without the dicts and the other models that lie inside it."""
    wrapper = listing.tensors[place.prefix + place.architecture.first].wrapper
    inner = tuple(p.prefix for p in places if p.prefix.startswith(place.prefix) and p.prefix != place.prefix)
    return [
        name
        for name, stored in listing.tensors.items()
        if name.startswith(place.prefix) and not name.startswith(inner) and stored.wrapper == wrapper
    ]
