"""Looking inside a model (`inspect`) and back over a run or a sweep (`write_report`)."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vit_jax.analysis.embeddings import filter_components as filter_components
    from vit_jax.analysis.embeddings import position_similarity as position_similarity
    from vit_jax.analysis.inspection import inspect as inspect
    from vit_jax.analysis.reports import show_report as show_report
    from vit_jax.analysis.reports import write_report as write_report
    from vit_jax.analysis.tracing import trace_attention as trace_attention

# Resolved on first use, since a report needs no JAX.
_HOMES = {
    "filter_components": "embeddings",
    "inspect": "inspection",
    "position_similarity": "embeddings",
    "show_report": "reports",
    "trace_attention": "tracing",
    "write_report": "reports",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
