"""Config sections that no lower layer defines."""

import dataclasses

from vit_jax.errors import check_choice, check_range
from vit_jax.evaluation.built_in import EvaluatorsSpec as EvaluatorsSpec
from vit_jax.models.execution import ATTENTION_PATHS, REMAT_POLICIES
from vit_jax.runtime import hardware


@dataclasses.dataclass(frozen=True)
class About:
    """The `about.*` keys: where a recipe comes from. They change nothing."""

    summary: str = ""
    source: str = ""
    published: str = ""  # Others' result for exactly this recipe; never given if anything is assumed.
    assumed: tuple[str, ...] = ()  # The keys whose values no source gives.
    status: str = ""


@dataclasses.dataclass(frozen=True)
class ExecutionSpec:
    """The `execution.*` keys."""

    dtype: str = "auto"  # bfloat16 where an accelerator has it. "fastest" also uses a CPU's.
    remat: str = "none"
    scan: bool = False
    attention: str = "auto"

    def __post_init__(self) -> None:
        check_choice("execution.dtype", self.dtype, hardware.DTYPES)
        check_choice("execution.remat", self.remat, REMAT_POLICIES)
        check_choice("execution.attention", self.attention, ("auto", *ATTENTION_PATHS))


@dataclasses.dataclass(frozen=True)
class MonitorSpec:
    """The `monitor.*` keys, for self-supervised runs."""

    queue_size: int = 0  # Training features to keep for kNN and the collapse measures; 0 turns both off.
    every: int = 50
    queries: int = 2048  # Held-out images that the kNN scores.
    neighbours: int = 200
    temperature: float = 0.07
    gradients: bool = False  # Log the first and last layers' largest gradients at every step.

    def __post_init__(self) -> None:
        for name, low in dict(queue_size=0, every=1, queries=1, neighbours=1, temperature=1e-3).items():
            check_range(f"monitor.{name}", getattr(self, name), low)
