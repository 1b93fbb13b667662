"""`vit-jax list`."""

import argparse
import dataclasses
import hashlib
import pathlib
from typing import Any

from vit_jax.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", choices=("models", "configs", "keys"))
    parser.add_argument(
        "names",
        nargs="*",
        help="only these: any models; configs, with their variants, sources and results; or the keys of a"
        " section (optimizer), of a component (muon, module:Name) or of one name (optimizer.momentum)",
    )
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax import cache

    def listing() -> tuple[Any, str]:
        return {"models": _models, "configs": _configs, "keys": _keys}[args.what](args.names)

    # Making a list imports JAX, which takes seconds. One that can name no user's code follows from ours.
    if any(map(_is_one, args.names)):
        flags.print_result(args, *listing())
    else:
        flags.print_result(args, *cache.remember("lists", (_own_code(), args.what, args.names), listing))


def _own_code() -> str:
    """A checksum of the whole package."""
    package, digest = pathlib.Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(bytes(path.relative_to(package)) + path.read_bytes())
    return digest.hexdigest()


def _keys(chosen: list[str]) -> tuple[Any, str]:
    from vit_jax.settings import key_list, key_page

    rows = key_list.select(chosen)
    return [dataclasses.asdict(row) for row in rows], key_page.as_text(rows)


def _models(chosen: list[str]) -> tuple[Any, str]:
    from vit_jax.models import counting
    from vit_jax.models.spec import MODEL_NAMES, model_spec

    chosen = chosen or list(MODEL_NAMES)
    sizes = [counting.measure(model_spec(name)) for name in chosen]
    rows = [
        {"name": name, "params": size.params, "gmacs": round(size.macs / 1e9, 3)}
        for name, size in zip(chosen, sizes, strict=True)
    ]
    lines = [
        f"{'model':<16}{'parameters':>13}{'GMACs':>10}",
        *(f"{row['name']:<16}{row['params']:>13,}{row['gmacs']:>10.2f}" for row in rows),
        "\nAt 224 px with 1,000 classes. Other names of the same forms work too, such as S/8 or R26x2.",
    ]
    return rows, "\n".join(lines)


def _configs(chosen: list[str]) -> tuple[Any, str]:
    from vit_jax import configs

    if chosen:
        rows = [
            _about(one) for name in chosen for one in ([name] if _is_one(name) else configs.variants(name))
        ]
        return rows, "\n\n".join(map(_in_full, rows))
    rows = [
        _about(name) | {"arguments": configs.arguments(name), "variants": configs.variants(name)}
        for name in configs.names()
    ]
    lines = []
    for row in rows:
        studies = [variant for variant in row["variants"] if ":name=" in variant]  # Each deserves a line.
        hint = f"  [{', '.join(row['arguments'])}]" if row["arguments"] and not studies else ""
        for one in map(_about, studies) if studies else [row]:
            kind = "sweep" if one["sweep"] else "run"
            lines.append(f"{one['name'].partition(',')[0]:<39}{kind:<7}{one['summary']}{hint}")
    advice = (
        "\nGive the arguments in brackets as in --config=pretrain:model=L/16,dataset=imagenet21k."
        "\n`vit-jax list configs NAME` shows a config's variants, with their sources and published results."
    )
    return rows, "\n".join([*lines, advice])


def _is_one(name: str) -> bool:
    """A config with its arguments, a file or a `module:Name`, as opposed to a bare installed name."""
    return ":" in name or name.endswith((".py", ".json"))


def _about(name: str) -> dict[str, Any]:
    from vit_jax import configs

    config = configs.load_config(name)
    return {"name": name, "sweep": configs.is_sweep(config), **config.about.to_dict()}


def _in_full(row: dict[str, Any]) -> str:
    facts = {key: row[key] for key in ("summary", "source", "published", "assumed", "status")}
    facts["assumed"] = ", ".join(row["assumed"])
    return "\n".join([row["name"], *(f"  {key:<11}{text}" for key, text in facts.items() if text)])
