"""What the methods that compare an image's views share: the heads, a teacher and exact microbatching."""

import abc
import dataclasses
import functools
from typing import Annotated, Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from vit_jax import limits
from vit_jax.components import Between, Layers, Probability, Section, Width
from vit_jax.data.augment import on_device
from vit_jax.data.specs import Augmentation
from vit_jax.errors import UserError
from vit_jax.models import Features
from vit_jax.objectives import base
from vit_jax.objectives.base import Objective, Outcome, Task, Tree, example_keys


class BatchStandardise(nn.Module):
    """BatchNorm without running statistics: the heads are only ever run in training."""

    affine: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        x = jax.nn.standardize(x, axis=0, variance=x.var(axis=0, keepdims=True), epsilon=1e-5)
        if not self.affine:
            return x
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return x * scale + self.param("bias", nn.initializers.zeros, x.shape[-1:])


class MlpHead(nn.Module):
    layers: int
    hidden_dim: int
    output_dim: int
    hidden_norm: bool
    output_norm: bool
    dtype: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # PyTorch's default.
        for index in range(self.layers):
            last = index == self.layers - 1
            width = self.output_dim if last else self.hidden_dim
            # A norm would cancel the bias, and MoCo v3's heads have none even where no norm follows.
            bias = not self.hidden_norm
            x = nn.Dense(width, bias, dtype=self.dtype, kernel_init=init, name=f"dense_{index}")(x)
            if self.output_norm if last else self.hidden_norm:
                x = BatchStandardise(affine=not last, name=f"norm_{index}")(x)
            if not last:
                x = nn.relu(x)
        return x.astype(jnp.float32)


Pair = tuple[jax.Array, ...]  # An array for each view. There are two, unless `views` is overridden.
Scored = tuple[jax.Array, dict[str, jax.Array]]
Temperature = Annotated[float, Between(1e-6)]


def unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.maximum((x * x).sum(-1, keepdims=True), 1e-24))


def similarities(a: jax.Array, b: jax.Array) -> jax.Array:
    """Cosines of unit rows. A TPU's default bfloat16 pass would be magnified by 1 / temperature."""
    return jnp.matmul(a, b.T, precision="highest")


def rising_momentum(first: float, step: jax.Array, total_steps: int) -> jax.Array:
    """A cosine from `first` to 1."""
    return 1 - (1 - first) * (1 + jnp.cos(jnp.pi * step / total_steps)) / 2


def view_per_pair(base: Augmentation, blur: Any, solarise: Any) -> tuple[Augmentation, ...]:
    """A view for each pair of probabilities."""
    if base.blur or base.solarise:
        raise UserError(
            "The two views differ in blur and solarisation: set objective.blur and objective.solarise"
            " instead of augment.blur and augment.solarise."
        )
    return tuple(base.replace(blur=b, solarise=s) for b, s in zip(blur, solarise, strict=True))


def run_on_views(
    objective: Objective, params: Tree, state: Tree, images: jax.Array, keys: jax.Array, **options: Any
) -> tuple[Features, Tree]:
    """One training pass over [batch, views, ...] images. An image's views stay together, on its device."""
    flat = jax.lax.collapse(images, 0, 2)
    out, state = objective.run_backbone(params, state, flat, train=True, keys=keys.ravel(), **options)
    return jax.tree.map(lambda x: x.reshape(*images.shape[:2], *x.shape[1:]), out), state


class Siamese(Objective):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(Objective.Config):
        # None takes the value in the method's `defaults`.
        hidden_dim: Width | None = None  # The width of the hidden layers in the projector and the predictor.
        output_dim: Width | None = None  # The width of their outputs.
        projector_layers: Layers | None = None  # The number of layers in the projector.
        # The number of layers in the predictor. None is the method's own, or else 0.
        predictor_layers: Annotated[int, Between(0), limits.LAYERS] | None = None
        head_norm: bool | None = None  # BatchNorm in both heads. None is the method's own, or else True.
        # BatchNorm at the end of the predictor. None is the method's own, or else False.
        predictor_output_norm: bool | None = None
        momentum: Probability = 0.99  # The momentum of the teacher, if the method has one.
        momentum_schedule: Literal["cosine", "constant"] = "cosine"  # `cosine` raises that momentum to 1.
        # The probability of blur in each of the two views.
        blur: tuple[Probability, Probability] = (1.0, 0.1)
        # The probability of solarisation in each of the two views.
        solarise: tuple[Probability, Probability] = (0.0, 0.2)

    separable = False
    if_collapsing = (
        "Try objective.head_norm=True, a predictor (objective.predictor_layers=2), a higher"
        " objective.momentum, a lower optimizer.learning_rate or a longer warm-up."
    )
    defaults: ClassVar[dict[str, Any]] = {}  # For the keys that are None.
    has_teacher: ClassVar[bool] = False
    unit_embeddings: ClassVar[bool] = True  # If not, `compare` gets them as the heads give them.
    projector_output_norm: ClassVar[bool] = False
    heads_see_both_views: ClassVar[bool] = False  # As one BatchNorm batch.

    def __init__(self, spec: Section, task: Task) -> None:
        shared: dict[str, Any] = dict(predictor_layers=0, predictor_output_norm=False, head_norm=True)
        shared |= dict(hidden_dim=4096, output_dim=256, projector_layers=2)
        super().__init__(spec.with_defaults(**shared | self.defaults), task)
        self.require_single_images()
        self.projector = self._head(self.config.projector_layers, self.projector_output_norm)
        self.predictor = self._head(self.config.predictor_layers, self.config.predictor_output_norm)

    @classmethod
    def unused_keys(cls, config: Any) -> tuple[str, ...]:
        return () if cls.has_teacher else ("momentum", "momentum_schedule")

    def describe(self) -> dict[str, str]:
        rising = f"rising to 1 on a cosine over {self.task.total_steps:,} steps"
        course = "constant" if self.config.momentum_schedule == "constant" else rising
        return {"teacher": f"momentum {self.config.momentum:g}, {course}"} if self.has_teacher else {}

    def _head(self, layers: int, output_norm: bool) -> MlpHead:
        config, norm, dtype = self.config, self.config.head_norm, self.task.execution.dtype
        return MlpHead(layers, config.hidden_dim, config.output_dim, norm, norm and output_norm, dtype)

    @abc.abstractmethod
    def compare(self, online: Pair, targets: Pair, params: Tree, step: jax.Array) -> Scored:
        """The loss and its metrics, from each view's [batch, width] embeddings.

        `targets` are the teacher's, which carry no gradient, or else `online` again.
        """

    @property
    def forward_passes(self) -> int:
        return len(self.views) * (1 + self.has_teacher)

    @property
    def views(self) -> tuple[Augmentation, ...]:
        return view_per_pair(self.task.augmentation, self.config.blur, self.config.solarise)

    def init(self, key: jax.Array) -> Tree:
        keys = jax.random.split(key, 3)
        features, variables = self.init_backbone(keys[0])
        projected, projector = self.projector.init_with_output(keys[1], features.pooled)
        variables["params"]["projector"] = projector["params"]
        if self.predictor.layers:
            variables["params"]["predictor"] = self.predictor.init(keys[2], projected)["params"]
        return variables

    def init_state(self, variables: Tree) -> Tree:
        state = super().init_state(variables)
        if self.has_teacher:
            state["teacher"] = {name: variables["params"][name] for name in ("backbone", "projector")}
        return state

    def prepare(self, batch: Tree, key: jax.Array) -> Tree:
        views = tuple(batch["views"])
        keys = [example_keys(jax.random.fold_in(key, at), len(view)) for at, view in enumerate(views)]
        return {"views": views, "keys": tuple(keys)}

    def loss(self, params: Tree, state: Tree, examples: Tree, step: jax.Array) -> tuple[jax.Array, Outcome]:
        encode, task = functools.partial(self._encode, params, state.get("teacher")), self.task
        held = {"batch_stats": state["batch_stats"]}
        if task.microbatches == 1:
            held, features = encode(held, examples)
        else:
            # Only the features are kept. The heads and the loss then see the whole batch, and the backward
            # pass reruns each microbatch against its slice of their gradient.
            again = jax.checkpoint(encode, prevent_cse=False)
            held, stacked = base.scan_microbatches(again, held, examples, task.microbatches, task.execution)
            features = base.join_microbatches(stacked)

        def for_compare(embeddings: jax.Array) -> Pair:
            return jnp.unstack(unit(embeddings) if self.unit_embeddings else embeddings, axis=1)

        projected = self._apply(self.projector, params["projector"], features[0])
        online = targets = for_compare(self._apply(self.predictor, params.get("predictor", {}), projected))
        if self.has_teacher:
            taught = self._apply(self.projector, state["teacher"]["projector"], features[1])
            targets = for_compare(jax.lax.stop_gradient(taught))
        loss, metrics = self.compare(online, targets, params, step)
        # 1 when the batch's directions cancel out, and 0 when they are all the same.
        metrics["embedding_spread"] = jnp.sqrt(unit(projected[:, 0]).var(axis=0).sum())
        if self.has_teacher:
            metrics["teacher_momentum"] = jnp.asarray(self.momentum(step), jnp.float32)
        return loss, Outcome(state | held, metrics, features[0][:, 0])

    def _encode(self, params: Tree, teacher: Tree | None, state: Tree, examples: Tree) -> tuple[Tree, Any]:
        """The [batch, views, width] features of the online backbone, and then of the teacher's, if any."""
        views = []
        for view, pixels, keys in zip(self.views, examples["views"], examples["keys"], strict=True):
            view_keys, *model_keys = jax.vmap(lambda key: jax.random.split(key, 3), out_axes=1)(keys)
            views.append((on_device.augment(view_keys, pixels, view, self.task.preprocessing), *model_keys))
        # One pass over all views sums the gradient across devices once. BatchNorm must see each alone.
        passes = []
        for together in [[view] for view in views] if self.uses_batch_statistics else [views]:
            images, online_keys, teacher_keys = jax.tree.map(lambda *x: jnp.stack(x, axis=1), *together)
            online, state = run_on_views(self, params, state, images, online_keys)
            taught = run_on_views(self, teacher, state, images, teacher_keys)[0] if teacher else None
            passes.append((online.pooled, taught and taught.pooled))
        return state, jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), *passes)

    def _apply(self, head: MlpHead, params: Tree, views: jax.Array) -> jax.Array:
        run: Any = functools.partial(head.apply, {"params": params})
        if self.heads_see_both_views:
            return run(jax.lax.collapse(views, 0, 2)).reshape(*views.shape[:2], -1)
        return jnp.stack([run(view) for view in jnp.unstack(views, axis=1)], axis=1)

    def momentum(self, step: jax.Array) -> jax.Array | float:
        if self.config.momentum_schedule == "constant":
            return self.config.momentum
        return rising_momentum(self.config.momentum, step, self.task.total_steps)

    def after_update(self, params: Tree, state: Tree, next_step: jax.Array) -> tuple[Tree, Tree]:
        if not self.has_teacher:
            return params, state
        # MoCo v3 moves the teacher just before it computes a step's keys, so with that step's momentum.
        student = {name: params[name] for name in state["teacher"]}
        teacher = optax.incremental_update(student, state["teacher"], 1 - self.momentum(next_step))
        return params, {**state, "teacher": teacher}
