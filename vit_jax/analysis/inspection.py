"""`inspect`: every figure that applies to some weights, each as a PNG beside its numbers."""

import io
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from vit_jax import components, inference, outputs, storage
from vit_jax.analysis import embeddings, figures, spreadsheet, tracing
from vit_jax.data import images
from vit_jax.data.specs import Augmentation
from vit_jax.errors import UserError, check_range
from vit_jax.models import Execution
from vit_jax.objectives import OBJECTIVES, Objective, ObjectiveSpec, Task, objective_class
from vit_jax.weights import exporting
from vit_jax.weights.bundle import Weights

Files = Iterator[tuple[str, bytes | str]]
_OF_WEIGHTS = ("filters.png", "filters.npz", "positions.png", "positions.npz")
_OF_IMAGES = (
    *("distance.png", "distance.csv", "attention.png", "attention.npz", "heads.npz"),
    *("reconstructions.png", "reconstructions.npz"),
)


def inspect(
    model: inference.Model | storage.PathLike,
    out: storage.PathLike,
    pictures: Any = None,
    *,
    show: int = 6,
    query: tuple[int, int] | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Writes the figures into the folder `out`.

    Args:
      model: What `vit_jax.load` takes, or what it returns.
      out: A local or gs:// folder.
      pictures: Paths, PIL images or uint8 arrays. The attention figures need at least one.
      show: How many of them to draw. The attention distance and the saved rollouts cover them all.
      query: See `trace_attention`.
      overwrite: Replace files in `out` that are inputs, or are not an earlier call's.

    Returns:
      The "files" written, the figures "skipped" with the reason for each, and the headline numbers.
    """
    if not isinstance(model, inference.Model):
        given = pictures if isinstance(pictures, list | tuple) else [] if pictures is None else [pictures]
        check_out(model, out, given, show, overwrite)
        model = inference.load(model)
    pictures = None if pictures is None else model.as_list(pictures)
    output = check_out(model.weights.origin, out, pictures or [], show, overwrite)
    result: dict[str, Any] = {"files": [], "skipped": {}}
    with output.locked():
        made = itertools.chain(
            _of_weights(model.weights, result),
            _of_attention(model, pictures, show, query, result),
            _of_objective(model.weights, pictures and pictures[:show], result),
        )
        files = {name: content.encode() if isinstance(content, str) else content for name, content in made}
        # An earlier figure that stayed would pass for one of these weights.
        output.write(files, stale=[path.name for path in output.folder.iterdir() if _is_named(path.name)])
    return result | {"files": [str(output.folder / name) for name in files]}


def check_out(
    weights: storage.PathLike, out: storage.PathLike, pictures: Sequence[Any], show: int, overwrite: bool
) -> outputs.Output:
    """Refuses an `out` that `inspect` would, before the weights are read."""
    check_range("show", show, 1)
    paths = [picture for picture in pictures if isinstance(picture, str | os.PathLike)]
    heads = [f"heads_{number + 1}.png" for number in range(min(show, len(pictures)))]
    names = [*_OF_WEIGHTS, *(_OF_IMAGES if pictures else ()), *heads]
    inputs = [*exporting.input_files(weights), *paths]
    return outputs.Output("inspect", storage.as_path(out), names, inputs, overwrite).check()


def is_earlier_output(path: storage.PathLike, out: storage.PathLike) -> bool:
    file = storage.as_path(path)
    if not _is_named(file.name) or file.parent.resolve() != storage.as_path(out).resolve():
        return False
    return outputs.recognised(file, outputs.Output("inspect", file.parent, [file.name]).is_ours)


def _is_named(name: str) -> bool:
    return name in (*_OF_WEIGHTS, *_OF_IMAGES) or bool(re.fullmatch(r"heads_\d+\.png", name))


def _of_weights(weights: Weights, result: dict[str, Any]) -> Files:
    spec, components = weights.spec, embeddings.filter_components(weights)
    which = "patch filters" if embeddings.reads_patches(spec) else "first convolution"
    yield "filters.png", figures.filters(components, which)
    yield "filters.npz", _npz(**components._asdict())
    result["filter_variance"] = components.variance.tolist()
    if not embeddings.has_position_table(spec):
        why = ", since its positions are rotary" if spec.position == "rotary" else ""
        result["skipped"]["positions"] = f"this model adds no position embeddings to its patches{why}"
        return
    similarity = embeddings.position_similarity(weights)
    which = "first block's embedding" if spec.position_at == "each_layer" else "embedding"
    yield "positions.png", figures.positions(similarity, which)
    yield "positions.npz", _npz(similarity=similarity)
    result["position_similarity"] = embeddings.similarity_by_relation(similarity)


def _of_attention(
    model: inference.Model, pictures: Any, show: int, query: tuple[int, int] | None, result: dict[str, Any]
) -> Files:
    spec = model.weights.spec
    obstacles = {
        "only the attention of a ViT or an AxialResNet is traced": not tracing.has_attention(spec),
        "merged tokens have no place in the image": spec.is_transformer and spec.merge_tokens,
        "no images were given": pictures is None,
    }
    if reason := next(filter(obstacles.get, obstacles), None):
        result["skipped"] |= dict.fromkeys(("attention", "heads", "distance"), reason)
        return
    trace = tracing.trace_attention(model, pictures, show=show, query=query)
    by_layer = {
        name: row[~np.isnan(row)].tolist() for name, row in zip(trace.layers, trace.distance, strict=True)
    }
    result |= {"images": len(trace.names), "distance": by_layer}
    yield "distance.png", figures.distance(trace)
    rows = [
        (int(name.split()[0]), name.partition(" ")[2] or "grid", head, round(pixels, 3))
        for name, row in by_layer.items()
        for head, pixels in enumerate(row, 1)
    ]
    yield "distance.csv", spreadsheet.csv_text(("layer", "along", "head", "pixels"), rows)
    if trace.rollout is None or trace.heads is None:
        result["skipped"] |= dict.fromkeys(("attention", "heads"), "this model's grid changes between layers")
        return
    yield "attention.png", figures.rollout(trace)
    yield "attention.npz", _npz(names=trace.names, captions=trace.captions, rollout=trace.rollout)
    for index in range(len(trace.heads)):
        yield f"heads_{index + 1}.png", figures.heads(trace, index)
    yield "heads.npz", _npz(names=trace.names[:show], layers=trace.layers, maps=trace.heads)


def _of_objective(weights: Weights, pictures: Any, result: dict[str, Any]) -> Files:
    if not pictures:
        if _may_illustrate(weights):
            result["skipped"]["reconstructions"] = "no images were given"
        return
    try:
        drawn = illustrate(weights, pictures)
    except UserError as error:
        result["skipped"]["reconstructions"] = str(error)
        return
    if drawn:
        yield "reconstructions.png", figures.reconstructions(drawn)
        yield "reconstructions.npz", _npz(titles=list(drawn), images=np.stack(list(drawn.values())))


def _npz(**arrays: Any) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


# What the objective that trained some weights makes of a few images, such as MAE's reconstructions.


def _may_illustrate(weights: Weights) -> bool:
    """A user's objective is given the benefit of the doubt, since it may not be imported."""
    if not weights.pretraining:
        return False
    built_in = OBJECTIVES.built_in.get(weights.pretraining.keys["name"])
    return not built_in or built_in.illustrate is not Objective.illustrate


def illustrate(weights: Weights, pictures: Sequence[Any], seed: int = 0) -> dict[str, np.ndarray]:
    """By title, [images, height, width, channels] pixels from 0 to 1. NaN marks what the model did not see.

    It is empty unless the weights have the parts that their objective needs for this.
    """
    if not weights.pretraining or not _may_illustrate(weights):
        return {}
    keys, preprocessing = weights.pretraining.keys, images.scaled_for(pictures, weights.preprocessing)
    with components.only_imported():
        known = ObjectiveSpec.keys_with(keys)
        spec = ObjectiveSpec(**{name: value for name, value in keys.items() if name in known})
        kind = objective_class(spec.name)
    task = Task(
        weights.spec.for_new_run(), Execution(), preprocessing, Augmentation(), 0, False, total_steps=1
    )
    objective = kind(spec, task)
    pixels = np.stack([images.prepare(picture, preprocessing) for picture in pictures])
    batch = {"views": (pixels,) * len(objective.views), "label": np.zeros(len(pixels), np.int32)}

    @jax.jit
    def run(params: Any, state: Any, batch: Any) -> list[jax.Array]:
        examples = objective.prepare(batch, jax.random.key(seed))
        drawn = objective.illustrate(params, state, examples)
        titles.extend(drawn)  # JAX would sort them.
        return list(drawn.values())

    titles: list[str] = []
    drawn = run(weights.params | weights.pretraining.params, {"batch_stats": weights.batch_stats}, batch)
    mean, std = np.array(preprocessing.mean, np.float32), np.array(preprocessing.std, np.float32)
    return {title: np.clip(np.asarray(x) * std + mean, 0, 1) for title, x in zip(titles, drawn, strict=True)}
