"""The interface between the one train step and whatever is being learned."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from vit_jax.components import Section, narrow
from vit_jax.data.fields import MASK, Field
from vit_jax.data.specs import Augmentation, Preprocessing
from vit_jax.errors import UserError
from vit_jax.measures import Prediction, Units
from vit_jax.models import Execution, Features, ModelSpec, create_backbone
from vit_jax.models.backbone import ImageShape

Tree = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Task:
    """What an objective needs to know about the run."""

    model: ModelSpec
    execution: Execution
    preprocessing: Preprocessing
    augmentation: Augmentation
    num_classes: int  # The head's outputs: classes of images or of masks, or numbers.
    multi_label: bool
    total_steps: int
    batch_size: int = 1
    microbatches: int = 1
    num_examples: int | None = None  # In the training split.
    class_counts: tuple[int, ...] | None = None  # Its images of each class, if `needs_class_counts`.
    class_names: tuple[str, ...] | None = None  # None if the data was not opened, as in a plan.
    fields: Mapping[str, Field] = dataclasses.field(default_factory=dict)  # Those that each batch has.
    target_keys: tuple[str, ...] = ()  # The fields that `data.target_key` names.
    units: Units | None = None  # Of those in the training split, if the head predicts numbers.

    @property
    def image_shape(self) -> ImageShape:
        return (*self.preprocessing.size, self.preprocessing.channels)

    @property
    def view_size(self) -> tuple[int, int]:
        """Of the training images, which `augment.size` may make other than those of evaluation."""
        return self.augmentation.preprocessing_from(self.preprocessing).size


class Pass(NamedTuple):
    """One forward pass that a training image costs. FLOPs are counted, and kernels checked, from these."""

    model: ModelSpec
    size: tuple[int, int]
    trains: str | None  # The part of the parameters that gets its gradient, such as "backbone".
    made_for: Preprocessing | None = None  # What its parameters were made for, if not the run's input.
    train: bool = True  # False if it runs as in evaluation, and so drops no patches.


class Outcome(NamedTuple):
    state: Tree
    metrics: dict[str, jax.Array]  # Scalars; means over the batch.
    features: jax.Array | None = None  # [batch, width], for the monitor's queue.


class Objective(abc.ABC):
    """Losses are written on the global batch, so any sum over it spans every device.

    Parameters keep the backbone under "backbone", and a classifier under "pre_logits" and "head". State
    keeps the backbone's BatchNorm statistics under "batch_stats". That is how a checkpoint of any
    objective opens as weights.
    """

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config:
        """Its fields are `objective.*` keys."""

        freeze_patches: bool = False  # Keep the patch projection at its random start, as MoCo v3 does.

    needs_labels: ClassVar[bool] = False
    # The fields that `prepare` reads in `batch["fields"]`. Data without one of them is refused.
    fields: ClassVar[tuple[str, ...]] = ()
    predicts: ClassVar[Prediction] = "classes"  # What its head gives, if it has one.
    # The loss is a mean over examples, so the step may accumulate it, handing the state from each microbatch
    # to the next. If not, `loss` gets the whole batch and must honour `task.microbatches` itself.
    separable: ClassVar[bool] = True
    # Parameters beside the backbone that open with the weights, for `init_from` and `illustrate`.
    kept_parts: ClassVar[tuple[str, ...]] = ()
    if_collapsing: ClassVar[str] = "Try a lower optimizer.learning_rate or a longer warm-up."

    def __init__(self, spec: Section, task: Task) -> None:
        self.spec, self.task = spec, task
        self.config: Any = narrow(self.Config, spec)
        task.model.backbone.has_batch_statistics(task.image_shape)  # This checks a user's backbone.
        if task.microbatches > 1 and self.uses_batch_statistics:
            raise UserError(
                "microbatch_size cannot be exact for this model: its backbone has BatchNorm, whose statistics"
                " would cover a microbatch instead of the batch. Leave microbatch_size unset and use"
                " execution.remat=full or more devices."
            )
        if MASK in task.fields:
            task.augmentation.check_masks()
        model = task.model
        if task.microbatches > 1 and model.is_transformer and model.skip_dropped and model.drop_path:
            raise UserError(
                "microbatch_size cannot be exact with model.skip_dropped, which draws among neighbours in the"
                " batch. Set model.skip_dropped=False, or leave microbatch_size unset."
            )

    @classmethod
    def classifies(cls, spec: Section) -> bool:
        """Whether it trains a classifier."""
        return cls.needs_labels

    @classmethod
    def reads_labels(cls, spec: Section) -> bool:
        """Whether data without labels is refused."""
        return cls.needs_labels

    @classmethod
    def needs_class_counts(cls, spec: Section) -> bool:
        """Counting may read the whole data set, so it is done only for an objective that asks."""
        return False

    @property
    def uses_batch_statistics(self) -> bool:
        return self.task.model.backbone.has_batch_statistics(self.task.image_shape)

    @property
    def forward_passes(self) -> int:
        """Of the backbone, for one training image."""
        return len(self.views)

    @property
    def passes(self) -> list[Pass]:
        """By default the backbone trains on each view. Further `forward_passes` begin again at the first."""
        model = self.task.model
        sizes = [view.preprocessing_from(self.task.preprocessing).size for view in self.views]
        again = itertools.islice(itertools.cycle(sizes), max(self.forward_passes - len(sizes), 0))
        return [
            *(Pass(model, size, "backbone") for size in sizes),
            *(Pass(model, size, None) for size in again),
        ]

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """Those of its classifier's outputs."""
        return self.task.class_names

    @property
    def views(self) -> tuple[Augmentation, ...]:
        return (self.task.augmentation,)

    @property
    def frozen(self) -> tuple[str, ...]:
        """Patterns for parameters that get no gradient and no decay."""
        if not self.spec.freeze_patches:
            return ()
        if "patch_embedding" not in self.task.model.backbone.layers_by_depth(self.task.image_shape):
            raise UserError(
                f"model.family={self.task.model.family} has no patch projection to freeze; set"
                " objective.freeze_patches=False."
            )
        return ("backbone/patch_embedding",)

    @property
    def gradient_factors(self) -> dict[str, float]:
        """The heads whose gradient `loss` scales, and by how much.

        Several are rivals, of which validation data chooses one. The objective then has a method `logits`.
        """
        return {}

    @property
    def rate_multipliers(self) -> dict[str, float | Callable[[jax.Array], Any]]:
        """Multiples of the learning rate, by patterns for parameters. Each may be a function of the step."""
        return {}

    def average_momentum(self, step: jax.Array) -> jax.Array | None:
        """Override this to keep a moving average of the parameters, which `loss` finds in `state["average"]`.

        It starts as a copy, and moves after each update. Evaluation, `vit_jax.load` and exports use it.
        """
        return None

    @abc.abstractmethod
    def init(self, key: jax.Array) -> Tree:
        """Fresh "params" and, if the backbone has them, "batch_stats"."""

    def init_state(self, variables: Tree) -> Tree:
        """The state that has no gradient, made once any pretrained weights are in `variables`."""
        return {"batch_stats": variables.get("batch_stats", {})}

    def load_frozen(self) -> Tree:
        """Weights that never change, such as a teacher's. `loss` finds them in `state["frozen"]`.

        They are sharded as parameters are. Checkpoints hold only their checksum, so every start loads them.
        """
        return {}

    def assumed_frequencies(self, shares: np.ndarray) -> np.ndarray | None:
        """How common its probabilities take each class to be, if batches have these `shares` of them."""
        return None

    def describe(self) -> dict[str, str]:
        """Lines for the summary that a run prints at its start, by their one-word titles."""
        return {}

    @abc.abstractmethod
    def prepare(self, batch: Tree, key: jax.Array) -> Tree:
        """Turns the pipeline's whole batch into `loss`'s input: arrays with a row an example.

        Leave the pixels as uint8 and augment them in `loss`, so that only a microbatch is ever floats.
        """

    @abc.abstractmethod
    def loss(
        self, params: Tree, state: Tree, examples: Tree, step: jax.Array
    ) -> tuple[jax.Array, Outcome]: ...

    def after_update(self, params: Tree, state: Tree, next_step: jax.Array) -> tuple[Tree, Tree]:
        return params, state

    def illustrate(self, params: Tree, state: Tree, examples: Tree) -> dict[str, jax.Array]:
        """Batches of normalised images for `inspect` to draw, by title. NaN is drawn as a gap."""
        return {}

    def init_backbone(self, key: jax.Array) -> tuple[Features, Tree]:
        """The features of a blank image, to make heads with, and fresh variables under "backbone"."""
        backbone = create_backbone(self.task.model, self.task.execution)
        features, variables = backbone.init_with_output(key, self.blank_images())
        return features, under_backbone(dict(variables))

    def run_backbone(
        self, params: Tree, state: Tree, *args: Any, model: ModelSpec | None = None, **options: Any
    ) -> tuple[Any, Tree]:
        """What the backbone's `apply` gives, and the state with any batch statistics moved."""
        statistics = state["batch_stats"]
        variables = {"params": params["backbone"], "batch_stats": statistics.get("backbone", {})}
        backbone = create_backbone(model or self.task.model, self.task.execution)
        out, moved = backbone.apply(variables, *args, mutable=["batch_stats"], **options)
        return out, {**state, "batch_stats": {"backbone": moved["batch_stats"]} if statistics else {}}

    def require_single_images(self) -> None:
        """For a method that compares an image's views."""
        if self.task.augmentation.mixes or self.task.augmentation.repeats > 1:
            raise UserError(
                f"{self.spec.name} pairs each image with its own other view, so it cannot use augment.mixup,"
                " augment.cutmix or augment.repeats; turn them off."
            )

    def require_raw_patches(self) -> None:
        """For a method that hides patches and predicts them."""
        name, model = self.spec.name, self.task.model
        if not model.is_transformer or model.has_stem:
            raise UserError(
                f"{name} needs a ViT on raw patches: convolutions would leak the hidden pixels to their"
                " neighbours. Choose another model.name or objective.name."
            )
        if model.pool == "attention" or model.projection:
            cure = "model.projection=0" if model.projection else "model.pool=mean"
            raise UserError(
                f"{name} scores patches, so it would leave attention pooling and a projection untrained."
                f" Set {cure}; fine-tuning can add them later."
            )
        if self.task.augmentation.mixes:
            raise UserError(f"{name} has no labels to mix; set augment.mixup and augment.cutmix to 0.")

    def blank_images(self) -> jax.Array:
        return jnp.zeros((1, *self.task.image_shape))


def example_keys(key: jax.Array, count: int) -> jax.Array:
    """A key for each row of the global batch."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(count))


def under_backbone(variables: Tree) -> Tree:
    """A bare backbone's variables, where a classifier would keep them."""
    return {collection: {"backbone": tree} for collection, tree in variables.items()}


# Cutting a sharded batch into microbatches without moving any example to another device.


def scan_microbatches(
    body: Any, carry: Any, examples: Any, count: int, execution: Execution
) -> tuple[Any, Any]:
    """`jax.lax.scan` over `count` microbatches. `join_microbatches` unstacks the body's outputs.

    Microbatch i is rows i, i + count, ..., so every device has a share of each.
    """
    cut = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), examples)
    return jax.lax.scan(lambda held, part: body(held, jax.tree.map(execution.shard_batch, part)), carry, cut)


def join_microbatches(stacked: Any) -> Any:
    """Per-example outputs of `scan_microbatches`, back in the batch's order."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), stacked)


# A frozen BatchNorm layer trains as it is evaluated: with its stored statistics, which do not change.
#
# Holding the statistics alone would not do, since the layers above would learn from other features than
# those that they are later given.


_FLAG = "frozen"


def frozen_norms(variables: Tree, frozen: Collection[str]) -> dict[str, bool]:
    """Each BatchNorm layer's name, and whether its scale and bias are among the `frozen` parameters."""
    statistics = traverse_util.flatten_dict(variables.get("batch_stats", {}), sep="/")
    names = [name.removesuffix("/mean") for name in statistics if name.endswith("/mean")]
    return {name: f"{name}/scale" in frozen and f"{name}/bias" in frozen for name in names}


def loss_with_frozen_norms(
    objective: Objective,
    is_frozen: dict[str, bool],
    params: Tree,
    state: Tree,
    examples: Tree,
    step: jax.Array,
) -> tuple[jax.Array, Outcome]:
    """`objective.loss`, for the layers that `frozen_norms` describes."""
    if not (objective.uses_batch_statistics and any(is_frozen.values())):
        return objective.loss(params, state, examples, step)
    # A flag travels with each layer's statistics, since scanned blocks share one trace and have no names.
    stored = traverse_util.flatten_dict(state["batch_stats"], sep="/")
    flags = {f"{name}/{_FLAG}": jnp.bool(frozen) for name, frozen in is_frozen.items()}
    flagged = {**state, "batch_stats": traverse_util.unflatten_dict(stored | flags, sep="/")}
    with nn.intercept_methods(_obey_flag):
        value, outcome = objective.loss(params, flagged, examples, step)
    updated = traverse_util.flatten_dict(outcome.state["batch_stats"], sep="/")
    unflagged = traverse_util.unflatten_dict({name: updated[name] for name in stored}, sep="/")
    return value, outcome._replace(state={**outcome.state, "batch_stats": unflagged})


def _obey_flag(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    if context.method_name != "__call__" or not layer.scope or not layer.has_variable("batch_stats", _FLAG):
        return call(*args, **kwargs)
    statistics = dict(layer.variables["batch_stats"])
    frozen = statistics.pop(_FLAG)
    mode = {"use_running_average": True} if isinstance(layer, nn.BatchNorm) else {"train": False}
    variables = {"params": layer.variables["params"], "batch_stats": statistics}
    others = {
        name: value for name, value in kwargs.items() if name not in mode
    }  # The mode may be given here.
    as_evaluated = layer.clone(parent=None, **mode).apply(variables, *args[:1], **others)
    as_trained = call(*args, **kwargs)
    for name, value in statistics.items():
        moved = layer.get_variable("batch_stats", name)
        layer.put_variable("batch_stats", name, jnp.where(frozen, value, moved))
    return jnp.where(frozen, as_evaluated, as_trained)
