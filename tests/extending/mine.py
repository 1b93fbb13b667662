"""Components as a user would write them, some of them wrongly."""

import dataclasses
from typing import Annotated, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from vit_jax.components import Between
from vit_jax.evaluation.evaluator import Evaluator
from vit_jax.models import Backbone, Block, Features, ViT, layers
from vit_jax.objectives import Objective, Siamese, Supervised

TEACHER = {"scale": 1.0}


class Net(Backbone):
    @dataclasses.dataclass(frozen=True)
    class Config:
        width: int = 8
        stride: Annotated[int, Between(1, 8)] = 4
        norm: Literal["layer", "batch"] = "layer"
        noise: float = 0.0
        window: tuple[int, int] = (4, 4)

    tensor_axes = ((r"wide/(kernel|bias)", -1), ("narrow/kernel", 0))

    @nn.compact
    def __call__(self, images, *, train=False, keys=None, grid=False):
        config = self.config
        x = nn.Conv(config.width, config.window, config.stride, name="stem")(images)
        x = (nn.LayerNorm(name="norm") if config.norm == "layer" else nn.BatchNorm(not train, name="norm"))(x)
        x = self.drop(nn.gelu(nn.Dense(2 * config.width, name="wide")(x)), keys if train else None)
        x = nn.Dense(config.width, name="narrow")(x)
        return Features(x.mean((1, 2)), x if grid else None)

    def drop(self, x, keys):
        return layers.dropout(x, self.config.noise, keys)


class OneKeyForAll(Net):
    def drop(self, x, keys):
        return x if keys is None else x * jax.random.bernoulli(keys[0], 0.5, x.shape)


class Detached(Net):
    def __call__(self, images, **options):
        return jax.lax.stop_gradient(super().__call__(images, **options))


class Mistaken(Net):
    def has_batch_statistics(self, image):
        return True


class Bare(Backbone):
    @nn.compact
    def __call__(self, images, **options):
        return nn.Dense(4)(images.mean((1, 2)))


class Scaled(ViT):
    @dataclasses.dataclass(frozen=True)
    class Config(ViT.Config):
        gain: float = 2.0
        depth: int = 1

    def pool(self, z):
        y, z = super().pool(z)
        return self.config.gain * y, z


class GatedBlock(Block):
    @nn.compact
    def __call__(self, x, keys, path_rate, positions):
        x = super().__call__(x, keys, path_rate, positions)
        gate = nn.BatchNorm(name="gate_norm")(x, use_running_average=not self.train).mean(1, keepdims=True)
        return layers.dropout(x * nn.sigmoid(nn.Dense(1, name="gate")(gate)), self.spec.gate_dropout, keys)


class Gated(ViT):
    @dataclasses.dataclass(frozen=True)
    class Config(ViT.Config):
        gate_dropout: float = 0.5
        cap: float | None = 1.0

    block = GatedBlock


class WithFlaxDropout(Net):
    def drop(self, x, keys):
        return nn.Dropout(0.5)(x, deterministic=keys is None)


class WithoutOptions(Backbone):
    def __call__(self, images):
        return Features(images.mean((1, 2)))


class Agreeing(Siamese):
    def compare(self, online, targets, params, step):
        return -(online[0] * online[1]).sum(-1).mean(), {}


class Verbose(Supervised):
    def loss(self, params, state, examples, step):
        loss, outcome = super().loss(params, state, examples, step)
        return loss, outcome._replace(metrics={"each": examples["own"]["labels"]})


class Counting(Supervised):
    @dataclasses.dataclass(frozen=True)
    class Config(Supervised.Config):
        label_smoothing: float = 0.25
        by: int = 1

    def init_state(self, variables):
        return {**super().init_state(variables), "seen": jnp.zeros((), jnp.int32)}

    def loss(self, params, state, examples, step):
        loss, outcome = super().loss(params, state, examples, step)
        seen = state["seen"] + self.config.by * len(examples["keys"])
        return loss, outcome._replace(state={**outcome.state, "seen": seen})


class Forgetful(Counting):
    def loss(self, params, state, examples, step):
        loss, outcome = super().loss(params, state, examples, step)
        return loss, outcome._replace(state={"batch_stats": {}})


class OfTheWholeBatch(Supervised):
    def example_losses(self, logits, targets):
        return super().example_losses(logits - logits.mean(0), targets)


class Taught(Supervised):
    def load_frozen(self):
        kernel = np.random.default_rng(0).standard_normal((64, self.task.num_classes), np.float32)
        return {"teacher": {"kernel": TEACHER["scale"] * kernel}}

    @property
    def rate_multipliers(self):
        return {"bias": 0.5}

    def loss(self, params, state, examples, step):
        images, _ = self.images_and_targets(examples)
        taught = images.reshape(len(images), -1)[:, :64] @ state["frozen"]["teacher"]["kernel"]
        logits = self.model.apply({"params": params}, images)
        loss = optax.softmax_cross_entropy(logits, jax.nn.softmax(taught)).mean()
        return loss, super().loss(params, state, examples, step)[1]


class TwoSizes(Supervised):
    @property
    def views(self):
        return self.task.augmentation, self.task.augmentation.replace(crop="inception", size=12)

    def prepare(self, batch, key):
        return [Supervised.prepare(self, {**batch, "views": (view,)}, key) for view in batch["views"]]

    def loss(self, params, state, examples, step):
        small, large = (Supervised.loss(self, params, state, view, step) for view in examples)
        sides = {
            f"side_{index}": jnp.float32(x["own"]["pixels"].shape[1]) for index, x in enumerate(examples)
        }
        return small[0] + large[0], small[1]._replace(metrics=sides)


class Undecorated(Supervised):
    class Config(Supervised.Config):
        gamma: float = 2.0


class Unfinished(Objective):
    pass


class Clashing(Supervised):
    @dataclasses.dataclass(frozen=True)
    class Config:
        name: str = "mine"


class Demanding(Supervised):
    @dataclasses.dataclass(frozen=True)
    class Config(Supervised.Config):
        teacher: str
        extra: "OnlyForTypeCheckers" = None  # noqa: F821


class Steps(Evaluator):
    """Its number rises through a run, and lower is better."""

    @dataclasses.dataclass(frozen=True)
    class Config:
        offset: float = 0.0

    metrics: ClassVar = {"steps": "low"}

    def __call__(self, state, tick):
        return {"validation/steps": int(state.step) + self.config.offset}


class Undirected(Evaluator):
    pass


def plain(learning_rate, gain=1):
    return optax.chain(optax.scale(gain), optax.scale_by_learning_rate(learning_rate))


def quoted(learning_rate, beta: "Annotated[float, Between(0, 1)]" = 0.9):
    return optax.sgd(learning_rate, beta)


def no_rate(rate):
    return optax.sgd(rate)


def no_transformation(learning_rate):
    return None
