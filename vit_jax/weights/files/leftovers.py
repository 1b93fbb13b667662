"""Accounts for what lies beside a model: a checkpoint's other entries, and a folder's other files.

Each is read, or is known to be harmless, or stops the command until the user says to ignore it.
"""

import dataclasses
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from vit_jax.errors import UserError
from vit_jax.weights.files.tensors import Listing, dotted, has_word, parts, some

# Words in the names of entries.
OPTIMIZER = r"opt|optim|optimi[sz]ers?"
TRAINING = (
    rf"{OPTIMIZER}|sched\w*|scalers?|loss(es)?|criterion|rng|random|callbacks|loops|ema|queue|chrono"
    r"|acc|accuracy|f1|auc|metrics?"
)
HARMLESS = (
    rf"{TRAINING}|amp|precision|seed|epochs?|steps?|iter(ation)?s?|itr|batch(es)?|samples|updates|lr|rate"
    r"|dropout|best$|prec|top|scores?|results?|history|logs?|train|val|valid|validation|test|version"
    r"|time(stamp)?|date|name|notes?|description|saver|averaged|initted|patience|fold|num|n|id|world"
)
# Entries that hold many settings. What these say under unknown names stays unstated, and is asked for.
SETTINGS = (
    r"(kw)?args|opts?|options|config|cfg|hparams|hyper\w*|settings|meta(data)?"
    r"|preprocess(ing)?|normali[sz]ation|stats"
)
_DEPTH = 6  # Of settings within settings. An object's attributes count as one level more.

_WEIGHTS = r".*\.(safetensors|bin|pt|pth|ckpt|tar|pkl|pickle|joblib)"
_TEXTS = r".*\.(json|ya?ml|txt|csv|np[yz])"
_HARMLESS_FILES = (
    r"\..*|(readme|licen[cs]e|notice|requirements|tokenizer|vocab|merges|special_tokens|added_tokens).*"
    r"|(open_clip_)?(pytorch_)?model([-.](fp16|\d+-of-\d+))*\.(safetensors|bin)(\.index\.json)?"  # Copies.
    r"|(open_clip|preprocessor|processor|generation)_config\.json"
    r"|(optimizer|scheduler|scaler|rng_state|training_args|trainer_state)\w*\.\w+"
    r"|(.*[-_])?(args|h?params|results|metrics|summary|history|logs?|predictions|features)\.(?!p|bin)\w+"
)


@dataclasses.dataclass(frozen=True)
class Entries:
    """What a checkpoint holds apart from its models, by dotted name."""

    outer: dict[str, Any] = dataclasses.field(default_factory=dict)  # In the dicts around the model.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # Within those, such as in `args`.

    def named(self, keys: str) -> list[Any]:
        """The values that are not empty, of the entries whose names end in one of `keys` ("a|b")."""
        items = (self.outer | self.settings).items()
        return [x for name, x in items if re.fullmatch(rf"(.*\.)?({keys})", name) and not is_empty(x)]


def entries(listing: Listing, wrapper: str, state_dicts: Container[str], ignore: Iterable[str]) -> Entries:
    """Those beside the model whose tensors are in the dict `wrapper`, which is one of `state_dicts`."""
    found, holders = Entries(), {shared for x in listing.tensors.values() for shared in _starts(x.wrapper)}

    def add(within: str, into: dict[str, Any], depth: int) -> None:
        for key, value in listing.dicts.get(within, {}).items():
            name = f"{within}{key}" if isinstance(key, str) else ""
            if not name or is_under(shown := name.replace("__dict__.", ""), ignore):
                continue
            if f"{name}." in listing.dicts and depth < _DEPTH and (depth or has_word(key, SETTINGS)):
                if depth:
                    into[shown] = value
                if not has_word(key, "class(es)?|labels?|id2label|label2id"):  # A class may have any name.
                    add(f"{name}.", found.settings, depth + 1)
            elif name in listing.tensors:
                if within not in state_dicts:
                    stored = listing.tensors[name]
                    into[shown] = stored.read().ravel().tolist() if 0 < sum(stored.shape) < 64 else stored
            elif depth or f"{name}." not in holders:
                into[shown] = value

    for start in _starts(wrapper):
        add(start, found.outer, 0)
    return found


def _starts(wrapper: str) -> list[str]:
    return ["", *(wrapper[: match.end()] for match in re.finditer(r"\.", wrapper))]


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | Mapping | list | tuple) and not value)


def is_under(name: str, starts: Iterable[str]) -> bool:
    return any(dotted(name).startswith(dotted(start)) for start in starts if parts(start))


def check_files(origin: str, names: Iterable[str], ignore: Iterable[str], is_export: bool) -> None:
    """`names` were not read. An export states all its settings, so only other weights can matter to it."""
    kinds = _WEIGHTS if is_export else f"{_WEIGHTS}|{_TEXTS}"
    odd = [
        x for x in names if re.fullmatch(kinds, x.lower()) and not re.fullmatch(_HARMLESS_FILES, x.lower())
    ]
    lists = [name for name in odd if has_word(name, "class(es)?|labels?") and re.fullmatch(_TEXTS, name)]
    hint = "".join(f" If {x} names the head's classes, add #classes={origin}/{x} instead." for x in lists[:1])
    refuse(origin, [name for name in odd if not is_under(name, ignore)], hint)


def refuse(origin: str, names: Sequence[str], hint: str = "") -> None:
    if names:
        raise UserError(
            f"{origin} has {some(names, 8)}, which vit-jax cannot read, and which may change what the model"
            f" gives. To do without, add #ignore={','.join(names)} to the location.{hint}"
        )
