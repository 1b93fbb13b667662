"""DINO: a student that sees large and small crops matches a slowly moving teacher that sees large ones."""

import dataclasses
import functools
import math
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.scipy.special import entr

from vit_jax import limits
from vit_jax.components import Between, Count, Layers, Probability, Section, Width
from vit_jax.data.augment import on_device
from vit_jax.data.specs import Augmentation
from vit_jax.models import Features
from vit_jax.objectives import siamese
from vit_jax.objectives.base import Objective, Outcome, Task, Tree, example_keys
from vit_jax.objectives.siamese import Temperature, rising_momentum, similarities, unit, view_per_pair

Area = Annotated[float, Between(0.001, 1)]


class Head(nn.Module):
    config: Any
    dtype: str

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The unit embedding, and its product with each prototype."""
        config, init = self.config, nn.initializers.normal(0.02)
        widths = [config.hidden_dim] * (config.projector_layers - 1) + [config.output_dim]
        for index, width in enumerate(widths):
            x = nn.gelu(x, approximate=False) if index else x
            x = nn.Dense(width, dtype=self.dtype, kernel_init=init, name=f"dense_{index}")(x)
        as_pytorch = nn.initializers.variance_scaling(1 / 3, "fan_out", "uniform")
        prototypes = self.param("prototypes", as_pytorch, (config.prototypes, config.output_dim))
        cosines = similarities(x := unit(x.astype(jnp.float32)), unit(prototypes))
        if not config.learn_prototype_lengths:
            return x, cosines
        # Under the same name, they are frozen and decayed as the prototypes are.
        lengths = self.param("lengths", lambda _: {"prototypes": jnp.ones(config.prototypes)})
        return x, cosines * lengths["prototypes"]


class DINO(Objective):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(Objective.Config):
        hidden_dim: Width = 2048  # The width of the head's hidden layers.
        output_dim: Width = 256  # The width of the head's bottleneck.
        projector_layers: Layers = 3  # The number of the head's layers before the prototypes.
        prototypes: Width = 65536  # The number of the head's outputs.
        learn_prototype_lengths: bool = False  # Otherwise every prototype has unit length.
        temperature: Temperature = 0.1  # The student's softmax temperature.
        teacher_temperature: tuple[Temperature, Temperature] = (0.04, 0.04)  # Before and after its warm-up.
        teacher_warmup_share: Probability = 0.3  # The share of the run in which that temperature changes.
        momentum: Probability = 0.996  # The teacher's first momentum. It rises to 1 on a cosine.
        centre_momentum: Probability = 0.9  # The momentum of the mean that centres the teacher's logits.
        freeze_prototypes_share: Probability = 0.01  # The prototypes stay fixed for this share of the run.
        freeze_backbone_share: Probability = 0.0  # The backbone stays fixed for this share of the run.
        local_views: Annotated[int, Between(0), limits.REPEATS] = 8  # The number of small crops.
        local_size: Count | None = None  # A small crop's side. None is 3/7 of a large one's, in patches.
        local_area: tuple[Area, Area] = (0.05, 0.4)  # The least and most of the image in a small crop.
        local_blur: Probability = 0.5  # The probability of blur in a small crop.
        blur: tuple[Probability, Probability] = (1.0, 0.1)  # The probability of blur in each large crop.
        solarise: tuple[Probability, Probability] = (0.0, 0.2)  # The same for solarisation.

    if_collapsing = "Lower objective.teacher_temperature or the learning rate, or raise objective.momentum."

    def __init__(self, spec: Section, task: Task) -> None:
        super().__init__(spec, task)
        self.require_single_images()
        self.head = Head(self.config, task.execution.dtype)

    @property
    def views(self) -> tuple[Augmentation, ...]:
        config, base, model = self.config, self.task.augmentation, self.task.model
        sides = base.preprocessing_from(self.task.preprocessing).size
        stride = model.stride if model.is_transformer else 1
        size = config.local_size or tuple(max(1, round(3 / 7 * side / stride)) * stride for side in sides)
        area = dict(zip(("min_area", "max_area"), sorted(config.local_area), strict=True))
        small = base.replace(crop="inception", size=size, blur=config.local_blur, **area)
        return (*view_per_pair(base, config.blur, config.solarise), *[small] * config.local_views)

    @property
    def forward_passes(self) -> int:
        return len(self.views) + 2

    @property
    def rate_multipliers(self) -> dict[str, Any]:
        config, total = self.config, self.task.total_steps
        shares = {"prototypes": config.freeze_prototypes_share, "backbone": config.freeze_backbone_share}
        return {part: functools.partial(jnp.less_equal, round(x * total)) for part, x in shares.items()}

    def average_momentum(self, step: jax.Array) -> jax.Array:
        return rising_momentum(self.config.momentum, step, self.task.total_steps)

    def init(self, key: jax.Array) -> Tree:
        backbone_key, head_key = jax.random.split(key)
        features, variables = self.init_backbone(backbone_key)
        variables["params"]["projector"] = self.head.init(head_key, features.pooled)["params"]
        return variables

    def init_state(self, variables: Tree) -> Tree:
        zeros = jnp.zeros(self.config.prototypes)
        means = {"logits": zeros, "choices": zeros, "embedding": jnp.zeros(self.config.output_dim)}
        return super().init_state(variables) | {"centre": zeros, "this_batch": means, "last_batch": means}

    def prepare(self, batch: Tree, key: jax.Array) -> Tree:
        views = batch["views"]
        keys = jnp.stack([example_keys(k, len(views[0])) for k in jax.random.split(key, len(views))], axis=1)
        small = jnp.stack(views[2:], axis=1) if views[2:] else None
        model_keys = jax.vmap(jax.vmap(jax.random.split))(keys)[:, :, 1]
        return {"large": tuple(views[:2]), "small": small, "keys": keys, "model_keys": model_keys}

    def teacher_temperature(self, step: jax.Array) -> jax.Array:
        first, last = self.config.teacher_temperature
        warmup = round(self.config.teacher_warmup_share * self.task.total_steps)
        return last + (first - last) * jnp.maximum(warmup - 1 - step, 0) / max(warmup - 1, 1)

    def targets(self, logits: jax.Array, centre: jax.Array, step: jax.Array) -> jax.Array:
        """The teacher's probabilities."""
        return jax.nn.softmax((logits - centre) / self.teacher_temperature(step))

    def loss(self, params: Tree, state: Tree, examples: Tree, step: jax.Array) -> tuple[jax.Array, Outcome]:
        teacher, student, state = self.encode_large(params, state, examples)
        return self.match_views(params, state, examples, step, teacher.pooled, student.pooled)

    def project(self, params: Tree, features: jax.Array) -> Any:
        """What `Head` gives."""
        return self.head.apply({"params": params}, features)

    def _augment(self, at: int, pixels: jax.Array, keys: jax.Array) -> jax.Array:
        return on_device.augment(keys, pixels, self.views[at], self.task.preprocessing)

    def encode_large(
        self, params: Tree, state: Tree, examples: Tree, grid: bool = False, **for_student: Any
    ) -> tuple[Features, Features, Tree]:
        """The teacher's and the student's [batch, 2, ...] features of the large crops, and the new state."""
        crops = [self._augment(at, examples["large"][at], examples["keys"][:, at]) for at in (0, 1)]
        inputs = jnp.stack(crops, axis=1), examples["model_keys"][:, :2]
        no_dropout = self.task.model.for_new_run()
        teacher, _ = siamese.run_on_views(self, state["average"], state, *inputs, grid=grid, model=no_dropout)
        return teacher, *siamese.run_on_views(self, params, state, *inputs, grid=grid, **for_student)

    def match_views(
        self, params: Tree, state: Tree, examples: Tree, step: jax.Array, teacher: Any, student: Any
    ) -> tuple[jax.Array, Outcome]:
        """DINO's loss, from the pooled features of the large crops. It encodes the small ones."""
        config, task, centre = self.config, self.task, state["centre"]
        if config.local_views:
            augment = jax.vmap(functools.partial(self._augment, 2), 1, 1)
            images = augment(examples["small"], examples["keys"][:, 2:])
            small, state = siamese.run_on_views(self, params, state, images, examples["model_keys"][:, 2:])
            student = jnp.concatenate([student, small.pooled], axis=1)
        embeddings, taught = self.project(state["average"]["projector"], teacher)
        targets = self.targets(taught, centre, step)
        log_q = jax.nn.log_softmax(self.project(params["projector"], student)[1] / config.temperature)
        other_views = log_q.sum(axis=1, keepdims=True) - log_q[:, :2]
        loss = -(targets * other_views).sum(-1).mean() / (log_q.shape[1] - 1)

        # The centre and two collapse measures need whole batches, so they lag a step behind.
        choices = jax.nn.one_hot(targets[:, :1].argmax(-1), config.prototypes)
        found, count = {"logits": taught, "choices": choices, "embedding": embeddings}, task.microbatches
        means = {name: state["this_batch"][name] + x.mean(axis=(0, 1)) / count for name, x in found.items()}
        before, most = state["last_batch"], min(count * len(choices), config.prototypes)
        metrics = {
            "target_entropy": entr(targets).sum(-1).mean() / math.log(max(len(centre), 2)),
            "prototype_use": ((before["choices"] > 0).sum() - 1).clip(0) / max(most - 1, 1),
            "embedding_spread": jnp.sqrt((1 - jnp.square(before["embedding"]).sum()).clip(0)),
            "teacher_temperature": self.teacher_temperature(step),
            "teacher_momentum": self.average_momentum(step),
        }
        return loss, Outcome({**state, "this_batch": state["this_batch"] | means}, metrics, teacher[:, 0])

    def after_update(self, params: Tree, state: Tree, next_step: jax.Array) -> tuple[Tree, Tree]:
        means, zeros = state["this_batch"], jax.tree.map(jnp.zeros_like, state["this_batch"])
        centre = state["centre"] + (1 - self.config.centre_momentum) * (means["logits"] - state["centre"])
        return params, {**state, "centre": centre, "this_batch": zeros, "last_batch": means}
