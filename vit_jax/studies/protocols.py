"""`evaluate`: weights and data to a result, by any protocol."""

import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from vit_jax import data, inference, logs, outputs, storage
from vit_jax.data import fields
from vit_jax.data.preprocessing import check_scale
from vit_jax.data.sources import HOLDOUT
from vit_jax.data.splits import ROLE_NAMES
from vit_jax.errors import UserError, check_choice
from vit_jax.evaluation import fewshot, imagenet, knn
from vit_jax.evaluation.frozen import Frozen
from vit_jax.experiment import remembering
from vit_jax.runtime import compilation, hosts
from vit_jax.settings import provenance, schema
from vit_jax.studies import claims, finetune, initial_weights, linear, vtab
from vit_jax.studies.request import Request
from vit_jax.weights import Weights, exporting

log = logging.getLogger(__name__)
_KEYS_WITHOUT_TRAINING = (
    "data.",
    "preprocess.",
    "image_size",
    "batch_size",
    "execution.dtype",
    "model.merge_tokens",
)


def evaluate(
    weights: storage.PathLike,
    source: storage.PathLike | None,
    protocol: str = "classify",
    overrides: Mapping[str, Any] | None = None,
    num_heads: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """What `vit-jax eval --json` prints. `overrides` are config keys, and `options` the protocol's flags."""
    logs.show()
    check_choice("protocol", protocol, PROTOCOLS)
    for name in options:
        if protocol not in (takers := [p for p, run in PROTOCOLS.items() if name in _options_of(run)]):
            cure = f"It is for --protocol={' or '.join(takers)}." if takers else "See `vit-jax eval --help`."
            raise UserError(f"The protocol {protocol} has no --{name}. {cure}")
    chosen = schema.choices(overrides := overrides or {}) | {"data.source": str(source or "")}
    converted = {name: schema.convert(name, x, schema.key_of(name, chosen)) for name, x in overrides.items()}
    for name, flag in (("init_from", "--weights"), ("data.source", "--data")):
        if name in converted:
            raise UserError(f"Use {flag} instead of --config.{name}.")
    for name in ("data.target_key", "data.mask_key"):
        if converted.get(name) and protocol != "classify":
            raise UserError(f"The protocol {protocol} scores classes. Give {name} to `vit-jax fit` instead.")
    if "workdir" not in _options_of(PROTOCOLS[protocol]):
        for name in converted:
            if not name.startswith(_KEYS_WITHOUT_TRAINING):
                taken = ", ".join(key + "*" * key.endswith(".") for key in _KEYS_WITHOUT_TRAINING)
                raise UserError(
                    f"The protocol {protocol} does not train, so has no {name}. It takes: {taken}."
                )
    if not source and protocol != "vtab":
        raise UserError("Say what to score with --data: tfds:NAME, a folder, a .csv or .npz file, or digits.")
    compilation.enable_cache()
    command = provenance.checksum(
        [str(source), converted, num_heads, {k: str(v) for k, v in options.items() if k != "overwrite"}]
    )
    loaded = None
    if "workdir" in _options_of(PROTOCOLS[protocol]):
        workdir = options.get("workdir")
        hosts.on_lead(lambda: _check_workdir(workdir, protocol, str(weights), bool(options.get("overwrite"))))
        loaded = _weights_to_resume(workdir, protocol, str(weights), command)
    size = converted.get("image_size")
    loaded = loaded or initial_weights.read(
        str(weights), num_heads, size if isinstance(size, tuple) else None
    )
    hosts.check_same({"preprocessing": dataclasses.asdict(loaded.preprocessing)})
    request = Request(str(weights), loaded, str(source or ""), converted, num_heads, command)
    if protocol not in ("vtab", "objectnet") and not loaded.seen:
        seen = remembering.seen_by(loaded, _source_spec(request))
        request = dataclasses.replace(request, weights=dataclasses.replace(loaded, seen=seen))
    return {"protocol": protocol, **PROTOCOLS[protocol](request, **options)}


def _check_workdir(workdir: storage.PathLike | None, protocol: str, location: str, overwrite: bool) -> None:
    if not workdir:
        return outputs.check_writable(storage.as_path(claims.DEFAULT_PARENT), "--workdir")
    folder = storage.as_path(workdir)
    read_in = {
        path.parent.resolve() for path in exporting.input_files(location) if path.name == "config.json"
    }
    if protocol == "linear" and folder.resolve() in read_in:
        raise UserError(f"{folder} is where the weights are read from. Choose another --workdir.")
    claims.check_workdir(folder, protocol, overwrite)


def _weights_to_resume(
    workdir: storage.PathLike | None, protocol: str, location: str, command: str
) -> Weights | None:
    """The weights that the study began with, though the run at `location` may have trained on since."""
    if not (earlier := hosts.on_lead(lambda: claims.to_resume(workdir, protocol, location, command))):
        return None
    folder, origin = earlier
    if not (copy := initial_weights.InitialWeights(storage.as_path(folder)).copy_of(origin)):
        return None
    log.info(
        f"{folder} began from {origin}, and goes on from its copy of those weights. To score a later"
        " checkpoint, choose a new --workdir."
    )
    return dataclasses.replace(inference.read_weights(copy), origin=origin)


def _options_of(run: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(run).parameters)[1:]


def _section(request: Request, prefix: str) -> dict[str, Any]:
    given = request.overrides.items()
    return {name.removeprefix(prefix): v for name, v in given if name.startswith(prefix) and v is not None}


def _frozen(request: Request, **preprocessing: Any) -> Frozen:
    check_scale(_section(request, "preprocess."))
    preprocessing |= _section(request, "preprocess.")
    if size := request.overrides.get("image_size"):
        preprocessing["size"] = size if isinstance(size, tuple) else (size, size)
    dtype = request.overrides.get("execution.dtype", "float32")
    loaded = inference.merging(request.weights, request.overrides.get("model.merge_tokens"))
    return Frozen(loaded, request.overrides.get("batch_size"), dtype, **preprocessing)


def _source_spec(request: Request) -> data.SourceSpec:
    spec = data.SourceSpec(request.source, **_section(request, "data."))
    spec.check_used(_section(request, "data."))
    return spec


def _open(
    spec: data.SourceSpec, frozen: Frozen, split: str | None, learns: bool = True
) -> tuple[data.Source, str]:
    """The source, and the role of the split to score."""
    role = next((role for role, names in ROLE_NAMES.items() if split and split.casefold() in names), None)
    if split and not role:
        spec, role = spec.replace(test_split=split), "test"
    source = data.open_source(
        spec,
        image_size=frozen.preprocessing.size,
        need_validation=role == "validation",
        need_labels=learns or frozen.weights.predicts == "classes",
        learns=learns,
    )
    role = role or list(source.splits)[-1]
    check_choice(f"split of {source.name}", role, source.splits)
    hosts.check_same({"data": source.fingerprint, "split": role})
    return source, role


def _about(source: data.Source, role: str, split: str | None) -> dict[str, Any]:
    name = split or (role if len(source.splits) > 1 or role != "train" else "all")
    return {"split": name, **({"skipped": len(source.skipped)} if source.skipped else {})}


def _unseen(
    frozen: Frozen, source: data.Source, role: str, cure: str = ""
) -> tuple[data.Source, dict[str, Any]]:
    split, left_out = frozen.unseen(source.splits[role], source.name, cure)
    return dataclasses.replace(source, splits=source.splits | {role: split}), left_out


def _for_head(spec: data.SourceSpec, loaded: Weights, given: Container[str]) -> data.SourceSpec:
    """Asks the data for what the head predicts."""
    for key, predicts in (("target_key", "numbers"), ("mask_key", "masks")):
        if getattr(spec, key) and loaded.predicts != predicts:
            raise UserError(
                f"{loaded.origin} predicts {loaded.predicts}, so data.{key} has no effect. For a head of"
                f" {predicts}, give that key to `vit-jax fit`."
            )
    if loaded.regression and not spec.target_key:
        return spec.replace(target_key=fields.target_key_for(loaded.labels or ["target"]))
    if not loaded.segmentation:
        return spec
    own = {key: value for key, value in loaded.mask_keys.items() if f"data.{key}" not in given}
    return spec.replace(extra_fields=(fields.MASK,), **own)


def _classify(request: Request, split: str | None = None) -> dict[str, Any]:
    frozen, spec = _frozen(request), _for_head(_source_spec(request), request.weights, request.overrides)
    score: Callable[[data.Source, str], dict[str, Any]] = frozen.classify
    if request.weights.predicts != "classes":
        score = functools.partial(frozen.measure, keys=fields.target_keys(spec))
    # Nothing is learned here, so nothing is held out: data with no splits is scored whole.
    whole = split is None or split.casefold() not in (*ROLE_NAMES["validation"], HOLDOUT)
    source, role = _open(spec.replace(holdout=0) if whole else spec, frozen, split, learns=False)
    about, seen = _about(source, role, split), frozen.weights.seen
    if spec.copies == "keep" or (split and split.casefold().partition("[")[0] in ROLE_NAMES["train"]):
        trained = len(seen.among(source.splits[role])) if seen else 0
        about |= {"left_out": 0 if seen else None} | ({"trained_on": True} if trained else {})
        return score(source, role) | about
    cure = " To score the training images anyway, pass --split=train." * (role == "train" or source.held_out)
    source, left_out = _unseen(frozen, source, role, cure)
    result = score(source, role)
    if left_out["left_out"]:  # Where scripts for the first release look for these scores.
        about["held_out"] = {name: x for name, x in result.items() if not isinstance(x, list)}
        about["held_out_details"] = {name: x for name, x in result.items() if isinstance(x, list)}
    return result | left_out | about


def _for_features(request: Request, split: str | None) -> tuple[Frozen, data.Source, str, dict[str, Any]]:
    frozen = _frozen(request)
    source, role = _open(_source_spec(request), frozen, split)
    if split and role == "train":
        raise UserError("This protocol learns from the training split, so cannot score it; drop --split.")
    if request.overrides.get("data.copies") == "keep":
        return frozen, source, role, {"left_out": 0} | _about(source, role, split)
    source, left_out = _unseen(frozen, source, role)
    return frozen, source, role, left_out | _about(source, role, split)


def _fewshot(
    request: Request,
    split: str | None = None,
    shots: Sequence[int] | None = None,
    seeds: int = fewshot.SEEDS,
    l2: float = fewshot.L2,
    layer: str = "pre_logits",
) -> dict[str, Any]:
    frozen, source, role, about = _for_features(request, split)
    return frozen.fewshot(source, role, shots, seeds, l2, layer) | about


def _knn(
    request: Request,
    split: str | None = None,
    neighbours: int = knn.NEIGHBOURS,
    temperature: float = knn.TEMPERATURE,
    layer: str = "pooled",
) -> dict[str, Any]:
    frozen, source, role, about = _for_features(request, split)
    return frozen.knn(source, role, neighbours, temperature, layer) | about


def _real(request: Request, labels: str | None = None) -> dict[str, Any]:
    return imagenet.real(_frozen(request), _source_spec(request), labels)


def _objectnet(request: Request) -> dict[str, Any]:
    if keys := list(_section(request, "data.")):
        raise UserError(f"ObjectNet is read as it was released, so data.{keys[0]} has no effect; drop it.")
    return imagenet.objectnet(_frozen(request, **imagenet.OBJECTNET_CROP), request.source)


PROTOCOLS: dict[str, Callable[..., dict[str, Any]]] = {
    "classify": _classify,
    "fewshot": _fewshot,
    "knn": _knn,
    "linear": linear.run,
    "finetune": finetune.run,
    "vtab": vtab.run,
    "real": _real,
    "objectnet": _objectnet,
}
