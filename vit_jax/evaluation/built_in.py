"""The built-in evaluators, and the `evaluators.*` keys. Each is turned on by the key of its own name."""

import dataclasses
import functools
from typing import Annotated, Any

from vit_jax import data, limits
from vit_jax.components import Between, Count, Kind, Repeats, Section, keys_of
from vit_jax.errors import UserError
from vit_jax.evaluation import fewshot, knn, probes, regression, scorecards, segmentation
from vit_jax.evaluation.evaluator import Better, Context, Evaluator, Tick, held_out, named
from vit_jax.forward import Forward, feature_function
from vit_jax.runtime import hosts
from vit_jax.training.state import TrainState


class Classify(Evaluator):
    """Scores the objective's head, if it has one, or the best of its rival heads."""

    @dataclasses.dataclass(frozen=True)
    class Config:
        classify: bool = True  # Score the head, if the objective has one: of classes, numbers or masks.

    def __init__(self, config: Any, context: Context) -> None:
        super().__init__(config, context)
        self._chooser, self._predicts = probes.chooser(config, context), context.learner.objective.predicts

    @functools.cached_property
    def _forward(self) -> Forward:
        context = self.context
        multi_label = context.source.multi_label
        loss = context.learner.objective.spec.loss or ("sigmoid" if multi_label else "softmax")

        def predict(variables: Any, pixels: Any, labels: Any) -> dict[str, Any]:
            logits: Any = context.model.apply(variables, pixels)
            if self._predicts != "classes":
                return {"outputs": logits}
            return scorecards.judge(logits, labels, loss, multi_label)

        return context.forward(predict)

    @property
    def metrics(self) -> Better:
        if self._chooser:
            return self._chooser.metrics
        is_scored = self.context.model.num_classes and self.config.classify
        multi_label = self.context.source.multi_label
        return scorecards.metric_directions(multi_label, self._predicts) if is_scored else {}

    def __call__(self, state: TrainState, tick: Tick) -> dict[str, Any]:
        if self._chooser:
            return self._chooser(state, tick)
        if self._predicts != "classes":
            draws = hosts.is_lead() and self.context.may_be_last(state)
            splits = held_out(self.context.source).items()
            results = {role: self._measure(state, split, tick, draws) for role, split in splits}
            scores, details = scorecards.for_a_run(results)
            return scores | details
        source, cards = self.context.source, {}
        for role, split in held_out(source).items():
            with self._forward.streaming(state.variables, split, tick) as parts:
                cards[role] = scorecards.scorecard(parts, source.class_names)
        details = scorecards.run_details(cards, source) if self.context.may_be_last(state) else {}
        return scorecards.run_metrics(cards) | details

    def _measure(self, state: TrainState, split: data.Split, tick: Tick, draws: bool) -> dict[str, Any]:
        with self._forward.streaming(state.variables, split, tick) as parts:
            if self._predicts == "masks" and split.store.masks:
                return segmentation.score(parts, split, split.store.masks, draws)
            return regression.score(parts, split, self.context.learner.objective.task.target_keys, draws)


class Knn(Evaluator):
    @dataclasses.dataclass(frozen=True)
    class Config:
        knn: bool = False  # Score kNN on the features of the whole training split.
        neighbours: Count = 200  # The number of neighbours that vote.
        temperature: Annotated[float, Between(1e-6)] = 0.07  # The temperature of their votes.

    def __init__(self, config: Any, context: Context) -> None:
        super().__init__(config, context)
        knn.require_single_labels(context.source, "evaluators.knn", "Or set evaluators.knn=False.")
        self._forward = context.forward(feature_function(context.model, "pooled"))

    @classmethod
    def is_on(cls, config: Any) -> bool:
        return config.knn

    @property
    def metrics(self) -> Better:
        return {"knn": "high"}

    def __call__(self, state: TrainState, tick: Tick) -> dict[str, Any]:
        source, votes = self.context.source, (self.config.neighbours, self.config.temperature)
        splits = source.splits["train"], held_out(source)
        features = functools.partial(self._forward.streaming, state.variables, tick=tick)
        answers = knn.answer(features, *splits, source.num_classes, *votes)
        return named({role: {"knn": float((got == true).mean())} for role, (got, true) in answers.items()})


class FewShot(Evaluator):
    @dataclasses.dataclass(frozen=True)
    class Config:
        # Score a few-shot probe with each of these numbers of images per class.
        fewshot: tuple[Count, ...] = ()
        fewshot_source: str | None = None  # The probe's data. None is the run's own.
        fewshot_seeds: Repeats = 3  # How many times the probe is repeated with other images.
        fewshot_l2: Annotated[float, Between(1e-9)] = 1024.0  # The probe's ridge penalty.

    def __init__(self, config: Any, context: Context) -> None:
        super().__init__(config, context)
        source = _open_other(config.fewshot_source, context) if config.fewshot_source else context.source
        knn.require_single_labels(
            source, "evaluators.fewshot", "Or set evaluators.fewshot_source to other data."
        )
        self._probe = fewshot.Probe(source, config.fewshot, config.fewshot_seeds, config.fewshot_l2)
        self._forward = context.forward(feature_function(context.model, "pre_logits"))
        self._splits = held_out(source)

    @classmethod
    def is_on(cls, config: Any) -> bool:
        return bool(config.fewshot)

    @property
    def metrics(self) -> Better:
        return {f"fewshot_{shots}": "high" for shots in self.config.fewshot}

    def __call__(self, state: TrainState, tick: Tick) -> dict[str, Any]:
        features = functools.partial(self._forward.streaming, state.variables, tick=tick)
        scores = {
            role: {f"fewshot_{shots}": float((labels == seeds).mean()) for shots, seeds in by_shots.items()}
            for role, (by_shots, labels) in self._probe.answer(features, self._splits, tick).items()
        }
        return named(scores)


def _open_other(name: str, context: Context) -> data.Source:
    own, size = context.source_spec, context.learner.objective.task.preprocessing.size
    spec = own.beside(name)
    if "imagenet2012" in name:  # Its validation split is the test data, which must not select.
        spec = spec.replace(test_split="validation", holdout=0.01)
    source = data.open_source(spec, image_size=size, need_validation=context.need_validation)
    hosts.check_same({"evaluators.fewshot_source": source.fingerprint})
    return source


class _BesideBuiltIn(Kind):
    def chosen(self, value: Any) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.built_in, *super().chosen(value))))


EVALUATORS = _BesideBuiltIn("evaluators.use", dict(classify=Classify, knn=Knn, fewshot=FewShot), Evaluator)


class EvaluatorsSpec(Section):
    """What runs every `eval_every` steps and at the end."""

    KINDS = (EVALUATORS,)

    use: tuple[str, ...] = ()  # Evaluators to add. See docs/extending.md#an-evaluator for your own.
    # The batch size of evaluation. None is the training microbatch.
    batch_size: Annotated[int, Between(0), limits.BATCH] | None = None

    def __init__(self, **given: Any) -> None:
        switches = [name for name in given.get("use", ()) if name in ("classify", "knn")]
        given |= dict.fromkeys(switches, True)
        super().__init__(**given)
        if "fewshot" in self.use and not self.fewshot:
            raise UserError("evaluators.use names fewshot, which needs evaluators.fewshot to be set.")

    def idle_keys(self) -> dict[str, str]:
        switches = {"knn": "evaluators.knn=True", "fewshot": "evaluators.fewshot=10"}
        off = [(name, config) for name, evaluator, config in self.chosen() if not evaluator.is_on(config)]
        return {key: switches.get(name, "") for name, c in off for key in keys_of(type(c)) if key != name}
