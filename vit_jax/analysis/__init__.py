"""Looking inside a model (`inspect`) and back over a run or a sweep (`write_report`)."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vit_jax.analysis.embeddings import filter_components, position_similarity
    from vit_jax.analysis.inspection import inspect
    from vit_jax.analysis.reports import show_report, write_report
    from vit_jax.analysis.tracing import trace_attention

__all__ = [
    "filter_components",
    "inspect",
    "position_similarity",
    "show_report",
    "trace_attention",
    "write_report",
]

# Resolved on first use, since a report needs no JAX.
_HOMES = {
    "filter_components": "embeddings",
    "inspect": "inspection",
    "position_similarity": "embeddings",
    "show_report": "reports",
    "trace_attention": "tracing",
    "write_report": "reports",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
