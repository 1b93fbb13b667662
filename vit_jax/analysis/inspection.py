"""`inspect`: every figure that applies to some weights, each as a PNG beside its numbers."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from vit_jax import inference, storage
from vit_jax.analysis import embeddings, figures, spreadsheet, tracing
from vit_jax.errors import check_range
from vit_jax.weights.bundle import Weights

Files = Iterator[tuple[str, bytes | str]]


def inspect(
    model: inference.Model | storage.PathLike,
    out: storage.PathLike,
    pictures: Any = None,
    *,
    show: int = 6,
    query: tuple[int, int] | None = None,
) -> dict[str, Any]:
    """Writes the figures into the folder `out`.

    Args:
      model: What `vit_jax.load` takes, or what it returns.
      out: A local or gs:// folder.
      pictures: Paths, PIL images or uint8 arrays. The attention figures need at least one.
      show: How many of them to draw. The attention distance and the saved rollouts cover them all.
      query: See `trace_attention`.

    Returns:
      The "files" written, the figures "skipped" with the reason for each, and the headline numbers.
    """
    check_range("show", show, 1)
    model = model if isinstance(model, inference.Model) else inference.load(model)
    folder = storage.as_path(out)
    result: dict[str, Any] = {"files": [], "skipped": {}}
    # The quick figures come first, so that a folder which cannot be written is found before the long part.
    for files in (_of_weights(model.weights, result), _of_attention(model, pictures, show, query, result)):
        for name, content in files:
            with storage.writing(folder / name):
                storage.write_whole(folder / name, content)
            result["files"].append(str(folder / name))
    return result


def _of_weights(weights: Weights, result: dict[str, Any]) -> Files:
    spec, components = weights.spec, embeddings.filter_components(weights)
    which = "patch filters" if embeddings.reads_patches(spec) else "first convolution"
    yield "filters.png", figures.filters(components, which)
    yield "filters.npz", _npz(**components._asdict())
    result["filter_variance"] = components.variance.tolist()
    if not embeddings.has_position_table(spec):
        result["skipped"]["positions"] = "this model adds no position embeddings to its patches"
        return
    similarity = embeddings.position_similarity(weights)
    which = "first block's embedding" if spec.position_at == "each_layer" else "embedding"
    yield "positions.png", figures.positions(similarity, which)
    yield "positions.npz", _npz(similarity=similarity)
    result["position_similarity"] = embeddings.similarity_by_relation(similarity)


def _of_attention(
    model: inference.Model, pictures: Any, show: int, query: tuple[int, int] | None, result: dict[str, Any]
) -> Files:
    if not tracing.has_attention(model.weights.spec):
        result["skipped"] |= dict.fromkeys(("attention", "heads", "distance"), "a ResNet has no attention")
        return
    if pictures is None:
        result["skipped"] |= dict.fromkeys(("attention", "heads", "distance"), "no images were given")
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


def _npz(**arrays: Any) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()
