"""The evaluator of an objective with rival heads, such as a linear probe at several rates."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax

from vit_jax import data
from vit_jax.data import fields
from vit_jax.errors import UserError
from vit_jax.evaluation import scorecards
from vit_jax.evaluation.evaluator import Better, Context, Evaluator, Tick, held_out
from vit_jax.forward import Rows
from vit_jax.training.state import TrainState


class Probes(Evaluator):
    """Chooses a head on validation data. Only a test split, which chose nothing, gives "eval/" scores."""

    def __init__(self, config: Any, context: Context) -> None:
        super().__init__(config, context)
        objective: Any = context.learner.objective
        optimizer, source = context.optimizer, context.source
        if optimizer.name != "sgd" or optimizer.weight_decay or optimizer.clip_norm:
            raise UserError(
                "Several objective.rate_factors are separate runs only under SGD with no weight decay and no"
                " clipping. Use that, or set objective.rate_factors=1 and sweep the rate."
            )
        if "validation" not in source.splits:
            raise UserError(
                "Choosing among objective.rate_factors needs validation data; set need_validation=True."
            )
        peak = optimizer.peak_rate(context.learner.batch_size)
        # "learning_rate" is as a config gives it, for optimizer.reference_batch; "peak_rate" was used.
        self._rates = [
            {
                "learning_rate": float(f"{optimizer.learning_rate * factor:.6g}"),
                "peak_rate": float(f"{peak * factor:.6g}"),
            }
            for factor in objective.gradient_factors.values()
        ]

        def predict(variables: Any, pixels: jax.Array, labels: jax.Array) -> dict[str, Any]:
            def judge(logits: jax.Array) -> dict[str, Any]:
                return scorecards.judge(logits, labels, objective.config.loss, source.multi_label)

            return jax.vmap(judge, 1, 1)(objective.logits(variables, pixels))

        self._forward = context.forward(predict)

    @property
    def metrics(self) -> Better:
        scores = scorecards.metric_directions(self.context.source.multi_label)
        return {**scores, "probe": "high", "probe_rate": "high"}

    def __call__(self, state: TrainState, tick: Tick) -> dict[str, Any]:
        source = self.context.source
        with contextlib.ExitStack() as stack:
            splits = held_out(source).items()
            tallies = {role: self._tally(state.variables, split, tick, stack) for role, split in splits}
            best, accuracies = best_of([tally.rows() for tally in tallies["validation"]])
            cards = {role: heads[best].scorecard() for role, heads in tallies.items()}
        results = scorecards.run_metrics(cards)
        if "test" not in cards:
            results = {name: value for name, value in results.items() if not name.startswith("eval/")}
        elif self.context.may_be_last(state):
            results |= scorecards.run_details(cards, source)
        return results | {
            "validation/probe": best,
            "validation/probe_rate": self._rates[best]["peak_rate"],
            "validation/rates": [
                rate | {"accuracy": accuracy} for rate, accuracy in zip(self._rates, accuracies, strict=True)
            ],
        }

    def _tally(
        self, variables: Any, split: data.Split, tick: Tick, stack: contextlib.ExitStack
    ) -> list[scorecards.Tally]:
        """One for each head."""
        names = self.context.source.class_names
        tallies = [stack.enter_context(contextlib.closing(scorecards.Tally(names))) for _ in self._rates]
        with self._forward.streaming(variables, split, tick) as parts:
            for part in parts:
                judged = {name: x for name, x in part.items() if not name.startswith(fields.PREFIX)}
                shared = {name: judged.pop(name) for name in ("label", "index")}
                for head, tally in enumerate(tallies):
                    tally.add(shared | {name: x[:, head] for name, x in judged.items()})
        return tallies


def chooser(config: Any, context: Context) -> Probes | None:
    """None unless the objective has several heads."""
    factors, optimizer = context.learner.objective.gradient_factors, context.optimizer.name
    if len(factors) > 1:
        return Probes(config, context)
    if set(factors.values()) - {1} and optimizer != "sgd":
        raise UserError(
            f"objective.rate_factors scales the gradient, which {optimizer} undoes. Set"
            " objective.rate_factors=1 and put the rate in optimizer.learning_rate, or use sgd."
        )
    return None


def best_of(each: Sequence[Rows]) -> tuple[int, list[float]]:
    """The most accurate head, with ties going to the lower loss, and every head's accuracy."""
    scores = [scorecards.score(rows) for rows in each]
    best = max(range(len(each)), key=lambda head: (scores[head]["accuracy"], -scores[head]["loss"]))
    return best, [score["accuracy"] for score in scores]
