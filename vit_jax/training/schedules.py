"""Learning-rate schedules: a linear warm-up, then a decay."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import optax

from vit_jax.errors import check_choice, check_range


@dataclasses.dataclass(frozen=True)
class ScheduleSpec:
    """The `schedule.*` keys."""

    # How the learning rate falls after the warm-up: `cosine`, `linear`, `step` or `constant`.
    decay: str = "cosine"
    # The length of the warm-up. A warm-up that would fill the run becomes a tenth of it.
    warmup_steps: int | None = None
    warmup_epochs: float | None = None  # The same in epochs, if `warmup_steps` is None.
    warmup_share: float = 0.0  # The same as a share of the run from 0 to 1, if both are None.
    start_rate: float = 0.0  # The learning rate at the start of the warm-up.
    end_rate: float = 0.0  # The learning rate at the end of cosine or linear decay.
    # When step decay drops the learning rate, as shares of the whole run from 0 to 1.
    drop_at: tuple[float, ...] = (0.3, 0.6, 0.9)
    drop_factor: float = 0.1  # Each drop multiplies the learning rate by this.
    # Stretches at the start of the run with another `image_size`, augmentation or dropout, each written as
    # `SHARE KEY=VALUE ...`. See docs/fast.md#progressive-resolution-and-other-phases.
    phases: tuple[str, ...] = ()
    # With `model.patch_dropout`, this last share of the steps, from 0 to 1, sees all patches.
    all_patches_share: float = 0.1

    def __post_init__(self) -> None:
        check_choice("schedule.decay", self.decay, ("cosine", "linear", "step", "constant"))
        for name in ("warmup_steps", "warmup_epochs", "start_rate", "end_rate", "drop_factor"):
            check_range(f"schedule.{name}", getattr(self, name) or 0, 0)
        check_range("schedule.warmup_share", self.warmup_share, 0, 1)
        check_range("schedule.all_patches_share", self.all_patches_share, 0, 1)
        for share in self.drop_at:
            check_range("Each of schedule.drop_at", share, 0, 1)


def warmup_length(spec: ScheduleSpec, total_steps: int, steps_per_epoch: float) -> int:
    """A warm-up that would fill the run, as in a short trial of a long recipe, becomes a tenth of it."""
    if spec.warmup_steps is not None:
        steps = spec.warmup_steps
    elif spec.warmup_epochs is not None:
        steps = round(spec.warmup_epochs * steps_per_epoch)
    else:
        steps = round(spec.warmup_share * total_steps)
    return steps if steps < total_steps else total_steps // 10


def rates_of(spec: ScheduleSpec, peak: float) -> dict[str, float]:
    end_share = spec.end_rate / peak if peak else 0.0
    return {"start": spec.start_rate, "peak": peak, "end": spec.end_rate, "end_share": end_share}


def create_schedule(
    spec: ScheduleSpec, rates: Mapping[str, Any], warmup_steps: int, total_steps: int
) -> optax.Schedule:
    """`rates` is what `rates_of` gives. Its numbers may be traced."""
    peak, remaining = rates["peak"], total_steps - warmup_steps
    if spec.decay == "cosine":
        decay = optax.cosine_decay_schedule(peak, remaining, rates["end_share"])
    elif spec.decay == "linear":
        decay = optax.linear_schedule(peak, rates["end"], remaining)
    else:
        drops: dict[int, float] = {}
        for share in spec.drop_at if spec.decay == "step" else ():
            at = round(share * total_steps) - warmup_steps
            drops[at] = drops.get(at, 1.0) * spec.drop_factor
        decay = optax.piecewise_constant_schedule(peak, drops)
    if not warmup_steps:
        return decay
    return optax.join_schedules(
        [optax.linear_schedule(rates["start"], peak, warmup_steps), decay], [warmup_steps]
    )
