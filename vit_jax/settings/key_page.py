"""Lays the keys out for a terminal, and as docs/keys.md, which this module prints when it is run."""

import functools
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from vit_jax.components import Kind
from vit_jax.settings import key_list
from vit_jax.settings.key_list import Row

_wrap = functools.partial(textwrap.wrap, width=100, break_on_hyphens=False, break_long_words=False)
REGENERATE = "python -m vit_jax.settings.key_page > docs/keys.md"
_OPENING = f"""\
<!-- Generated from the comments on the config fields. Edit those, and run:
{REGENERATE} -->

# Config keys

This page lists every key of a [config](configs.md). `--config.KEY=VALUE` changes a key.
The same list is on the command line:

```sh
vit-jax list keys optimizer             # a section
vit-jax list keys muon                  # a component
vit-jax list keys optimizer.momentum    # one key
vit-jax list keys mine:Net --json       # your own component
```

- A component is a part that a config chooses by name, such as an objective or an optimizer. Each section
  gives the keys that always apply, and then each built-in component that adds keys.
- [Your own components](extending.md#keys) bring more keys. The meaning of each is the comment on its line,
  the comment above it or a docstring below it. An optimizer can also use `Args:` in its docstring.
- A key that you give and that nothing reads is [refused](configs.md#keys-that-have-no-effect).
- A default holds unless the config sets the key. `None` turns a setting off, or leaves it to whatever else
  decides it.
- On the command line, a list has commas between its items, as in `0.3,0.6,0.9`. A range or a choice applies
  to each item.
"""
# In the order of the page.
_SECTIONS = {
    key_list.TOP_LEVEL: "These keys are at the top level of a config, so they have no prefix."
    " `None` or 0 turns off an interval other than `log_every`. See [Training](training.md) and"
    " [Checkpoints](checkpoints.md).",
    "model": "A key that is unset or `None` takes its value from `model.name`, or from the weights of"
    " `init_from`. The defaults below hold where neither decides. See [Models](models.md).",
    "data": "The value of `data.source` and the files that it names decide which reader opens them. `packed`"
    " reads Parquet files and archives, and `path` stands for any path until it is opened."
    " If a key that describes a [table](data.md#tables) is `None`, the reader works it"
    " out, and refuses if there is doubt. See [Data](data.md).",
    "preprocess": "These keys say how evaluation and prediction turn an image into the model's input. A key"
    " that is unset or `None` follows the weights of `init_from`. The defaults below hold without weights.",
    "augment": "These keys say how a training image is made. See [Augmentation](data.md#augmentation), and"
    " [Extending](extending.md#an-augmentation) for your own crop or operation.",
    "objective": "See [Training](training.md) and [Self-supervision](self-supervision.md).",
    "optimizer": "See [Training](training.md) and [Muon](fast.md#muon).",
    "schedule": "The learning rate rises linearly in a warm-up, and then decays. No number may be negative.",
    "mesh": "The data-parallel axis takes the devices that these keys leave. See [Training](training.md).",
    "execution": "These keys say how the step is computed. See [Performance](performance.md).",
    "evaluators": "Evaluators run every `eval_every` steps and at the end. See [Evaluation](evaluation.md).",
    "monitor": "The monitor watches a [self-supervised](self-supervision.md) run.",
    "about": "These keys say [where a recipe comes from](configs.md#sources-and-published-results). They"
    " change nothing in a run.",
}


def as_text(rows: Sequence[Row]) -> str:
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for row in sorted(rows, key=lambda row: _place(row.section)):
        default = "required" if row.required else f"default {_code(row.default)}"
        head = f"{row.key}  ({_values(row)}; {default})".replace("`", "")
        lines = groups.setdefault((row.section, row.components), [])
        lines += _wrap(head, initial_indent=" " * 2, subsequent_indent=" " * 8)
        lines += _wrap(row.meaning, initial_indent=" " * 6, subsequent_indent=" " * 6)
    parts = [
        "\n".join([_title(components).replace("`", "") if components else section, *lines])
        for (section, components), lines in groups.items()
    ]
    sections = dict.fromkeys(row.section for row in rows)
    if all(row.components for row in rows):
        parts += [f"`vit-jax list keys {each}` also shows the keys that always apply." for each in sections]
    if sections.keys() & {"model", "preprocess"}:
        parts.append(
            "Unset model.* and preprocess.* keys follow model.name and the weights, then these defaults."
        )
    return "\n\n".join(parts) or "It has no keys of its own."


def _title(components: Sequence[str]) -> str:
    key = components[0].partition("=")[0]
    names = ", ".join(each.partition("=")[2] for each in components)
    return f"`{key}={names}`" if key_list.is_chosen_by_name(key_list.KINDS[key]) else f"Reader: `{names}`"


def as_markdown() -> str:
    rows = key_list.built_in()
    sections = sorted(dict.fromkeys(row.section for row in rows), key=_place)
    parts = [_OPENING, "Sections: " + ", ".join(f"[{name}](#{name})" for name in sections) + "."]
    for section in sections:
        parts += [f"## {section}", _SECTIONS.get(section, "")]
        parts.append(_table([row for row in rows if row.section == section and not row.components]))
        for kind in key_list.KINDS.values():
            if kind.key.startswith(f"{section}."):
                parts += _components(kind, rows)
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def _place(section: str) -> int:
    return [*_SECTIONS, section].index(section)


def _components(kind: Kind, rows: Sequence[Row]) -> Iterator[str]:
    """A key that several components have is described once: for all of them, or under the first."""
    labels = {f"{kind.key}={name}": component for name, component in kind.built_in.items()}
    general = [row for row in rows if len(labels) > 1 and row.components == tuple(labels)]
    if general:
        yield from (f"### Every built-in `{kind.key}`", _table(general))
    owned = {
        label: [row for row in rows if label in row.components and row not in general] for label in labels
    }
    for label, component in labels.items():
        if not (own := owned[label]):
            continue
        yield from (f"### {_title([label])}", _table([row for row in own if row.components[0] == label]))
        sentences = []
        for first in dict.fromkeys(row.components[0] for row in own if row.components[0] != label):
            shared = [row for row in own if row.components[0] == first]
            is_all = shared == [row for row in owned[first] if row.components[0] == first]
            names = (
                "all the keys" if is_all else ", ".join(_code(row.key.partition(".")[2]) for row in shared)
            )
            anchor = re.sub(r"[^\w-]", "", _title([first]).lower().replace(" ", "-"))
            sentences.append(f"It has {names} under [`{first.partition('=')[2]}`](#{anchor}).")
        yield " ".join(sentences)
        if defaults := getattr(component, "defaults", None):
            values = ", ".join(f"`{name}={value}`" for name, value in defaults.items())
            yield f"In place of `None`, this method uses {values}."


def _table(rows: Sequence[Row]) -> str:
    lines = ["| Key | Values | Default | Meaning |", "|---|---|---|---|"]
    for row in rows:
        default = "required" if row.required else _code(row.default)
        cells = _code(row.key), _values(row), default, _linked(row.meaning)
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines) if rows else ""


def _values(row: Row) -> str:
    text = f"{row.type} {row.range}".strip().replace(" at least", ", at least", 1)
    if row.choices:
        text = ("list of " if row.type.startswith("list") else "") + ", ".join(map(_code, row.choices))
    return text + (", or `None`" if row.optional and row.type != "any value" else "")


def _code(value: Any) -> str:
    if isinstance(value, tuple):
        return f"`{','.join(map(str, value)) or '()'}`"
    return '`""`' if value == "" else f"`{value}`"


def _linked(meaning: str) -> str:
    """A comment names a page of the manual by its path."""
    return re.sub(r"docs/([\w-]+\.md)(#[\w-]+)?", r"[\1](\1\2)", meaning)


if __name__ == "__main__":
    print(as_markdown(), end="")
