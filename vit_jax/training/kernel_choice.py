"""Picks the attention path for a run."""

from vit_jax.errors import check_choice
from vit_jax.models.execution import ATTENTION_PATHS, Execution
from vit_jax.models.spec import ModelSpec


def choose_attention(
    requested: str, spec: ModelSpec, image_size: tuple[int, int], execution: Execution, *, verify: bool
) -> str:
    check_choice("execution.attention", requested, ("auto", *ATTENTION_PATHS))
    return "plain" if requested == "auto" else requested
