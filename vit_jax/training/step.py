"""The one train step, and the state that it starts from."""

import dataclasses
import functools
import logging
import math
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from vit_jax.data.fields import MASK
from vit_jax.errors import UserError
from vit_jax.models import ModelSpec, lora
from vit_jax.models.backbone import MatrixShape
from vit_jax.objectives import Objective, Outcome, base
from vit_jax.runtime import hardware
from vit_jax.training import averaging, layer_decay, optimizers, sharding
from vit_jax.training.rates import Rates
from vit_jax.training.schedules import ScheduleSpec
from vit_jax.training.state import TrainState, Tree, flatten, unflatten

log = logging.getLogger(__name__)

_INIT_STREAM = 2**32 - 1  # No step has this number.


class Learner:
    """Owns the state of an objective and an optimizer on a mesh: its shapes, its shards and its start."""

    def __init__(
        self,
        objective: Objective,
        optimizer: optimizers.OptimizerSpec,
        schedule: ScheduleSpec,
        mesh: Mesh,
        batch_size: int,
        *,
        warmup_steps: int = 0,
        shard_optimizer: bool = False,
        queue_size: int = 0,
        watch_gradients: bool = False,
    ) -> None:
        self.objective, self.mesh, self.batch_size = objective, mesh, batch_size
        self.spec, self._shard_optimizer = optimizer, shard_optimizer
        self.queue_slots, self.watch_gradients = -(-queue_size // batch_size), watch_gradients
        for view in objective.views:
            view.check_size(objective.task.preprocessing)
        self.step = Step(self, objective)  # With the config's own values, which evaluation always has.
        self._init_variables = jax.jit(objective.init)  # Traced once, though used three times.
        self.abstract_variables: Tree = jax.eval_shape(self._init_variables, jax.random.key(0))
        names = list(flatten(self.abstract_variables["params"]))
        self.frozen = optimizers.matching((*optimizer.freeze, *objective.frozen), names, "optimizer.freeze")
        self.frozen |= _frozen_by_lora(objective.task.model, names, optimizer.unfreeze)
        if len(self.frozen) == len(names):
            raise UserError("optimizer.freeze leaves no parameter to train; narrow it.")
        self.norms = base.frozen_norms(self.abstract_variables, self.frozen)
        self.statistics_move = objective.uses_batch_statistics and not all(self.norms.values())
        decayed = optimizers.matching(optimizer.decay_on, names, "optimizer.decay_on")
        for pattern in optimizer.clip_on:
            if optimizers.matching([pattern], names, "optimizer.clip_on") <= self.frozen:
                raise UserError(f"optimizer.clip_on={pattern} matches only frozen parameters; remove it.")
        patterns = [*optimizer.multipliers(), *objective.rate_multipliers.items()]
        fixed = [(pattern, by) for pattern, by in patterns if not callable(by)]
        multipliers = optimizers.multipliers_by_name(fixed, names) if fixed else {}
        self.rate_schedules = [(pattern, by) for pattern, by in patterns if callable(by)]
        self.lends_average = type(objective).average_momentum is not Objective.average_momentum
        if self.lends_average and optimizer.polyak:
            raise UserError(
                f"{objective.spec.name} keeps its own average of the weights; set optimizer.polyak=None."
            )
        self._averages = self.lends_average or bool(optimizer.polyak)
        self._backbone = objective.task.model.backbone
        if decay := optimizer.layer_decay:
            by_depth = layer_decay.multipliers(decay, self._backbone, objective.task.image_shape, names)
            multipliers = {name: multipliers.get(name, 1) * factor for name, factor in by_depth.items()}
        self.hidden_matrices = self._hidden_matrices() if optimizer.takes("hidden_matrices") else {}
        create_optimizer = functools.partial(
            optimizers.create_optimizer,
            optimizer,
            decayed=decayed,
            hidden_matrices=self.hidden_matrices,
            execution=dataclasses.replace(objective.task.execution, mesh=mesh),
            total_steps=objective.task.total_steps,
        )
        self.rates = Rates(
            optimizer,
            schedule,
            multipliers,
            create_optimizer,
            batch_size=batch_size,
            warmup_steps=warmup_steps,
            total_steps=objective.task.total_steps,
        )
        self.tensor_axes = self._backbone.tensor_axes

    def _hidden_matrices(self) -> dict[str, MatrixShape]:
        """Those that are trained, under their full names."""
        params, owner = self.abstract_variables["params"], type(self._backbone).__name__
        shapes = {name: value.shape for name, value in flatten(params.get("backbone", {})).items()}
        declared = self._backbone.hidden_matrices(self.objective.task.image_shape, shapes)
        for name, shape in declared.items():
            if name not in shapes or len(shape) != 2 or math.prod(shape) != math.prod(shapes[name]):
                found = f"has the shape {shapes[name]}" if name in shapes else "is not one of its parameters"
                raise UserError(
                    f"{owner}.hidden_matrices gives {shape} as the two sides of {name}, which {found}."
                )
        named = {f"backbone/{name}": shape for name, shape in declared.items()}
        trained = {name: shape for name, shape in named.items() if name not in self.frozen}
        if not trained:
            why = "all of them are frozen" if named else f"{owner}.hidden_matrices names none"
            log.info(f"optimizer.name={self.spec.name} has no hidden matrix to train: {why}.")
        return trained

    @property
    def newton_schulz_steps(self) -> int:
        """How many of them each hidden matrix costs in a step."""
        return self.spec.newton_schulz_steps if self.spec.takes("newton_schulz_steps") else 0

    @property
    def rate_factors(self) -> dict[str, float]:
        """Each logged learning rate, as a multiple of the schedule's."""
        # The other optimizers normalise the gradient, which undoes a factor on it.
        factors = self.objective.gradient_factors if self.spec.name == "sgd" else {}
        if len(factors) == 1:
            return {"learning_rate": next(iter(factors.values()))}
        return {"learning_rate": 1.0} | {f"learning_rate/{head}": each for head, each in factors.items()}

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """Shapes that carry their shardings."""
        shapes = jax.eval_shape(self._new_state, jax.ShapeDtypeStruct((), jnp.uint32), {})
        shapes = shapes._replace(frozen=self._frozen_shapes, rates=self._rate_arrays)
        shardings = sharding.state_shardings(self.mesh, shapes, self._shard_optimizer, self.tensor_axes)
        return jax.tree.map(
            lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings
        )

    @functools.cached_property
    def frozen_weights(self) -> Tree:
        """What `objective.load_frozen` gives, on the host."""
        return jax.tree.map(np.asarray, self.objective.load_frozen())

    @property
    def _frozen_shapes(self) -> Tree:
        return jax.eval_shape(lambda weights: weights, self.frozen_weights)

    @functools.cached_property
    def _rate_arrays(self) -> Tree:
        return self.rates.as_arrays(self.trainable(self.abstract_variables["params"]))

    def completed(self, state: TrainState) -> TrainState:
        """With the parts that no checkpoint holds."""
        return state._replace(
            frozen=jax.tree.map(sharding.place, self.frozen_weights, self.shardings.frozen),
            rates=jax.tree.map(sharding.place, self._rate_arrays, self.shardings.rates),
        )

    @functools.cached_property
    def shardings(self) -> TrainState:
        return jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)

    def init(self, seed: int, pretrained: Tree | None = None) -> TrainState:
        """A new state, made in its shards. `pretrained` holds any part of the variables."""
        given = {
            name: sharding.place(
                value, sharding.parameter_sharding(self.mesh, name, value.shape, rules=self.tensor_axes)
            )
            for name, value in flatten(pretrained or {}).items()
        }
        create = jax.jit(self._new_state, out_shardings=self.shardings.stored)
        return self.completed(create(jnp.uint32(seed), given))

    def _new_state(self, seed: jax.Array, given: Tree) -> TrainState:
        fresh = flatten(self._init_variables(jax.random.fold_in(jax.random.key(seed), _INIT_STREAM)))
        variables = unflatten(
            fresh | {name: value.astype(fresh[name].dtype) for name, value in given.items()}
        )
        params = variables["params"]
        state = TrainState(
            step=jnp.zeros((), jnp.int32),
            seed=seed,
            params=params,
            optimizer=self.rates.constant.optimizer.init(self.trainable(params)),
            objective={"batch_stats": variables.get("batch_stats", {})}
            | self.objective.init_state(variables),
            average=params if self._averages else {},
            queue={},
            average_stats=variables.get("batch_stats", {}) if self._averages else {},
        )
        if not self.queue_slots:
            return state
        features = jax.eval_shape(
            self.step.features, state._replace(frozen=self._frozen_shapes), self.step.abstract_batch
        )
        if features is None:
            raise UserError("monitor.queue_size is for the self-supervised objectives; set it to 0.")
        shape = (self.queue_slots, self.batch_size)
        queue = {
            "features": jnp.zeros((*shape, features.shape[-1])),
            "labels": jnp.full(shape, -1, jnp.int32),
        }
        return state._replace(queue=queue)

    def trainable(self, params: Tree) -> Tree:
        return {name: value for name, value in flatten(params).items() if name not in self.frozen}


class Step:
    """Updates a learner's state by one objective. Each phase of a run has one, over the same state."""

    def __init__(self, learner: Learner, objective: Objective) -> None:
        self.learner, self.objective = learner, objective

    def __call__(self, state: TrainState, batch: Tree) -> tuple[TrainState, dict[str, jax.Array]]:
        return self.jitted(state, batch)

    @property
    def abstract_batch(self) -> Tree:
        task = self.objective.task

        def rows(*shape: int, dtype: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(
                (self.learner.batch_size, *shape), dtype, sharding=sharding.batch_sharding(self.learner.mesh)
            )

        sizes = [view.preprocessing_from(task.preprocessing).size for view in self.objective.views]
        views = tuple(rows(*size, task.preprocessing.channels, dtype=jnp.uint8) for size in sizes)
        label = rows(*([1] if task.multi_label else []), dtype=jnp.int32)
        fields = {
            name: rows(*(sizes[0] if name == MASK else field.shape), dtype=field.dtype)
            for name, field in task.fields.items()
        }
        batch = {"views": views, "label": label, "index": rows(dtype=jnp.int32)}
        return batch | ({"fields": fields} if fields else {})

    def features(self, state: TrainState, batch: Tree) -> jax.Array | None:
        return self._loss(state, state.params, state.objective, self._examples(state, batch))[1].features

    def _loss(self, state: TrainState, params: Tree, held: Tree, examples: Tree) -> tuple[jax.Array, Outcome]:
        """`held` stands in for the objective's state."""
        lent = {"frozen": state.frozen} if state.frozen else {}
        lent |= {"average": state.average} if self.learner.lends_average else {}
        try:
            loss, outcome = base.loss_with_frozen_norms(
                self.objective, self.learner.norms, params, held | lent, examples, state.step
            )
        except flax.errors.InvalidRngError as error:
            raise UserError(
                "A layer such as nn.Dropout asked Flax for a random key, which would make the run depend on"
                " how the batch is cut. Use vit_jax.models.layers.dropout(x, rate, keys)."
            ) from error
        for name in (name for name, value in outcome.metrics.items() if jnp.ndim(value)):
            raise UserError(f"The metric {name} must be one number, such as a mean over the batch.")
        kept: Tree = {"batch_stats": {}} | {
            name: value for name, value in outcome.state.items() if name not in lent
        }
        if differing := flatten(kept).keys() ^ flatten(held).keys():
            raise UserError(
                f"{type(self.objective).__name__}.loss must return a state with the entries that init_state"
                f" made, but they differ in {min(differing)}. Return {{**state, ...}}."
            )
        return loss, outcome._replace(state=kept)

    def _examples(self, state: TrainState, batch: Tree) -> Tree:
        key = jax.random.fold_in(jax.random.key(state.seed), state.step)
        try:
            return self.objective.prepare({"fields": {}} | batch, key)
        except KeyError as error:
            raise UserError(
                f"{type(self.objective).__name__}.prepare looked for {error} in vain. If that is a field of"
                f" the data, declare it in the class: fields = ({error},)."
            ) from error

    @functools.cached_property
    def jitted(self) -> Any:
        """It donates the state."""
        if self.objective is not self.learner.objective:
            self.objective.load_frozen()  # It may keep something for `loss`, such as the teacher's module.
        return jax.jit(
            self._step,
            out_shardings=(self.learner.shardings, sharding.replicated(self.learner.mesh)),
            donate_argnums=0,
            compiler_options=hardware.compiler_options(self.learner.mesh),
        )

    def lower(self) -> Any:
        """The step, traced for this mesh without data or memory."""
        return self.jitted.lower(self.learner.abstract_state, self.abstract_batch)

    def gradients(self, state: TrainState, batch: Tree) -> tuple[jax.Array, Outcome, Tree]:
        """The whole batch's loss, outcome and gradient; frozen parameters have none."""
        objective, count = self.objective, self.objective.task.microbatches
        examples = self._examples(state, batch)
        everything, trainable = flatten(state.params), self.learner.trainable(state.params)

        @functools.partial(jax.value_and_grad, has_aux=True)
        def differentiate(trainable: Tree, held: Tree, part: Tree) -> tuple[jax.Array, Outcome]:
            return self._loss(state, unflatten(everything | trainable), held, part)

        if count == 1 or not objective.separable:
            (loss, outcome), gradients = differentiate(trainable, state.objective, examples)
            return loss, outcome, gradients

        def accumulate(carried: tuple[Tree, Tree], part: Tree) -> tuple[tuple[Tree, Tree], Any]:
            total, held = carried
            (loss, outcome), gradients = differentiate(trainable, held, part)
            total = optax.tree.add_scale(total, 1 / count, gradients)
            return (total, outcome.state), (loss, outcome.metrics, outcome.features)

        start = optax.tree.zeros_like(trainable), state.objective
        (gradients, held), (losses, metrics, features) = base.scan_microbatches(
            accumulate, start, examples, count, objective.task.execution
        )
        outcome = Outcome(held, jax.tree.map(jnp.mean, metrics), base.join_microbatches(features))
        return losses.mean(), outcome, gradients

    def _step(self, state: TrainState, batch: Tree) -> tuple[TrainState, dict[str, jax.Array]]:
        learner = self.learner
        loss, outcome, gradients = self.gradients(state, batch)
        trainable = learner.trainable(state.params)
        rule = learner.rates.rule(state.rates)
        updates, optimizer = rule.optimizer.update(gradients, state.optimizer, trainable)
        updates = dict(updates)
        for pattern, schedule in learner.rate_schedules:
            for name in (
                optimizers.matching([pattern], flatten(state.params), "rate_multipliers") - learner.frozen
            ):
                updates[name] *= schedule(state.step)
        params = unflatten(flatten(state.params) | dict(optax.apply_updates(trainable, updates)))
        params, objective = self.objective.after_update(params, outcome.state, state.step + 1)
        rate = jnp.asarray(rule.schedule(state.step), jnp.float32)
        metrics = {
            "loss": loss,
            **{name: rate * factor for name, factor in learner.rate_factors.items()},
            "gradient_norm": optax.tree.norm(gradients),
            **outcome.metrics,
        }
        if learner.watch_gradients:
            task = self.objective.task
            metrics |= _layer_maxima(gradients, task.model.backbone.layers_by_depth(task.image_shape))
        queue = state.queue
        if queue:
            # The monitor's kNN votes for one class, so rows with several labels give none.
            labels = (
                batch["label"] if batch["label"].ndim == 1 else jnp.full(learner.batch_size, -1, jnp.int32)
            )
            latest = {"features": outcome.features, "labels": labels}
            queue = {
                name: queue[name].at[state.step % learner.queue_slots].set(latest[name]) for name in queue
            }
        updated = state._replace(
            step=state.step + 1, params=params, optimizer=optimizer, objective=objective, queue=queue
        )
        return self._averaged(state, updated, batch), metrics

    def _averaged(self, before: TrainState, state: TrainState, batch: Tree) -> TrainState:
        """`state` with its average, and the average's statistics, brought up to date."""
        learner = self.learner
        if learner.spec.polyak:
            share = averaging.share_of_step(learner.spec.polyak, before.step)
        elif (momentum := self.objective.average_momentum(before.step)) is not None:
            share = 1 - momentum
        else:
            return state
        average: Any = optax.incremental_update(state.params, state.average, share)
        if not learner.statistics_move:
            return state._replace(average=average)

        def measure(statistics: Tree) -> Tree:
            held = {**before.objective, "batch_stats": statistics}
            return self._loss(before, average, held, self._examples(before, batch))[1].state["batch_stats"]

        due = averaging.statistics_are_due(share, before.step, self.objective.task.total_steps)
        statistics = jax.lax.cond(due, measure, lambda unchanged: unchanged, state.average_stats)
        return state._replace(average=average, average_stats=statistics)


def _frozen_by_lora(model: ModelSpec, names: list[str], unfreeze: tuple[str, ...]) -> set[str]:
    if model.lora_rank:
        own = {name for name in names if name.startswith("backbone/") and not lora.is_adapter(name)}
        return own - optimizers.matching(unfreeze, own, "optimizer.unfreeze")
    if unfreeze:
        raise UserError("optimizer.unfreeze undoes what LoRA freezes; set model.lora_rank, or leave it out.")
    return set()


def _layer_maxima(gradients: Tree, layers: list[str]) -> dict[str, jax.Array]:
    """The largest gradient entry in the backbone's first and last trainable layers (MoCo v3, Figure 4)."""
    each = (
        [x for name, x in gradients.items() if f"{name}/".startswith(f"backbone/{layer}/")]
        for layer in layers
    )
    trained = [found for found in each if found]
    ends = {"first_layer": trained[0], "last_layer": trained[-1]} if trained else {}
    return {
        f"gradient_max/{name}": jnp.stack([jnp.abs(gradient).max() for gradient in found]).max()
        for name, found in ends.items()
    }
