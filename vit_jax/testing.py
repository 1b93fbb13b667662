"""The contract that every backbone and objective must keep, as one check that your own tests can call."""

import functools
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vit_jax import configs, experiment, inference, trees
from vit_jax.data.augment import on_device
from vit_jax.errors import UserError
from vit_jax.models import Backbone, create_backbone
from vit_jax.runtime import checkpoints
from vit_jax.runtime.workdir import Workdir
from vit_jax.training import sharding
from vit_jax.training.state import TrainState
from vit_jax.training.step import Learner

_RUN = {
    "image_size": 16,
    "batch_size": 16,
    "total_steps": 2,
    "checkpoint_every": 1,
    "data.num_classes": 5,
    "data.num_examples": 64,
    "evaluators.classify": False,
    "execution.dtype": "float32",
}
_SMALL_VIT = {
    "model.name": "Ti/4",
    "model.depth": 1,
    "model.width": 16,
    "model.mlp_dim": 16,
    "model.num_heads": 2,
}


def check_contract(overrides: Mapping[str, Any], *, tolerance: float = 1e-3) -> dict[str, str]:
    """Trains for two steps on synthetic images, and raises `AssertionError` at the first broken promise.

    Args:
      overrides: Config keys, such as {"model.family": "mine:Net"}. With no `model.*` key, it takes a ViT.
      tolerance: The relative distance that rounding may put between two computations of one result.

    Returns:
      For each of "init", "step", "accumulation", "sharding" and "save and load": "passed", or why it did not
      apply. Sharding needs several devices; JAX_NUM_CPU_DEVICES=8 simulates them.
    """
    names_model = any(key.startswith("model.") for key in overrides)
    values = {**_RUN, **({} if names_model else _SMALL_VIT), **overrides}
    config = configs.load_config({}, values)
    with jax.default_matmul_precision("highest"):
        learner = _learner(config, {}, jax.local_devices()[:1])
        state, batch = _check_init(learner), _batch(learner)
        wanted = _check_step(learner, state, batch)

        def compare(other: Learner, cure: str) -> str:
            _require(_distance(_gradients(other, state, batch), wanted) <= tolerance, cure)
            return "passed"

        report = {"init": "passed", "step": "passed"}
        try:
            halves = _learner(config, {"microbatch_size": config.batch_size // 2}, jax.local_devices()[:1])
        except UserError as error:
            report["accumulation"] = f"refused: {error}"
        else:
            report["accumulation"] = compare(
                halves,
                "The loss or its gradient changes with microbatch_size. Draw random numbers from each"
                " example's own key, and set separable = False if the loss is not a mean over examples.",
            )
        report["sharding"] = "skipped: there is one device"
        if (count := min(2 ** (jax.local_device_count().bit_length() - 1), 8)) > 1:
            mesh = {"mesh.fsdp": 2, "mesh.tensor": 2 if count > 2 else 1}
            report["sharding"] = compare(
                _learner(config, mesh, jax.local_devices()[:count]),
                f"The loss or its gradient changes on the mesh {mesh}. Check the backbone's tensor_axes.",
            )
    with tempfile.TemporaryDirectory() as folder:
        _check_save_and_load(config, learner, Path(folder), tolerance)
    return report | {"save and load": "passed"}


def _require(holds: Any, message: str) -> None:
    if not holds:
        raise AssertionError(message)


def _distance(given: Any, wanted: Any) -> float:
    """The largest, over a tuple's parts."""

    def joined(tree: Any) -> np.ndarray:
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(np.float64)

    pairs = zip(map(joined, given), map(joined, wanted), strict=True)
    return float(np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-12) for a, b in pairs]))


def _learner(config: Any, changes: Mapping[str, Any], devices: Any) -> Learner:
    return experiment.abstract_run(configs.load_config(config, changes), devices).learner


def _check_init(learner: Learner) -> TrainState:
    """Returns a state with noise on its parameters, since a head of zeros would hide the backbone."""
    state, task = jax.device_get(learner.init(0)), learner.objective.task
    arrays = trees.flatten(state)
    _require("backbone" in state.params, 'init must keep the backbone under params["backbone"].')
    for name, array in arrays.items():
        _require(np.isfinite(array).all(), f"{name} does not start finite.")
    backbone = task.model.backbone
    for question in (Backbone.has_batch_statistics, Backbone.feature_grid):
        said, traced = (
            getattr(backbone, question.__name__)(task.image_shape),
            question(backbone, task.image_shape),
        )
        _require(
            said == traced, f"The backbone's {question.__name__} gives {said}, but a trace gives {traced}."
        )
    for layer in backbone.layers_by_depth(task.image_shape):
        exists = any(f"{name}/".startswith(f"params/backbone/{layer}/") for name in arrays)
        _require(exists, f"layers_by_depth names {layer}, which has no parameters.")
    random = np.random.default_rng(0)
    noisy = jax.tree.map(lambda x: (x + 0.1 * random.standard_normal(x.shape)).astype(x.dtype), state.params)
    return state._replace(params=noisy)


def _batch(learner: Learner) -> dict[str, Any]:
    random, classes = np.random.default_rng(1), max(learner.objective.task.num_classes, 2)
    return jax.tree.map(
        lambda x: random.integers(256 if x.ndim == 4 else classes, size=x.shape).astype(x.dtype),
        learner.step.abstract_batch,
    )


def _gradients(learner: Learner, state: TrainState, batch: dict[str, Any]) -> tuple[Any, Any]:
    places = learner.abstract_state, learner.step.abstract_batch
    placed = jax.tree.map(lambda x, like: sharding.place(x, like.sharding), (state, batch), places)
    loss, _, gradients = jax.jit(learner.step.gradients)(*placed)
    return jax.device_get((loss, gradients))


def _check_step(learner: Learner, state: TrainState, batch: dict[str, Any]) -> tuple[Any, Any]:
    loss, gradients = _gradients(learner, state, batch)
    for name, value in {
        "The loss": loss,
        **{f"The gradient of {k}": x for k, x in gradients.items()},
    }.items():
        _require(np.isfinite(value).all(), f"{name} is not finite.")
    of_backbone = [x for name, x in gradients.items() if name.startswith("backbone/")]
    _require(any(x.any() for x in of_backbone or gradients.values()), "No gradient reaches the backbone.")
    return loss, gradients


def _check_save_and_load(config: Any, learner: Learner, workdir: Path, tolerance: float) -> None:
    last = Workdir(workdir).checkpoint(config.total_steps)

    def train() -> tuple[Any, ...]:
        experiment.train(config, workdir)
        groups = ["params", "average", "average_stats", "objective", "optimizer"]
        return (checkpoints.read_arrays(last, groups),)

    unbroken = train()
    shutil.rmtree(last)
    Workdir(workdir).summary.unlink()
    _require(
        _distance(train(), unbroken) <= tolerance**2,
        "A resumed run differs from an unbroken one. Keep all that changes in the state, and draw random"
        " numbers from the given keys.",
    )
    task, (stored,) = learner.objective.task, unbroken
    pixels = np.random.default_rng(2).integers(256, size=(2, *task.image_shape), dtype=np.uint8)
    statistics = stored.get("average_stats") or stored.get("objective", {}).get("batch_stats", {})
    params = stored.get("average") or stored["params"]
    variables = {"params": params["backbone"], "batch_stats": statistics.get("backbone", {})}
    with jax.default_matmul_precision("highest"):
        wanted = jax.jit(functools.partial(create_backbone(task.model).apply, grid=True))(
            variables, on_device.normalise(pixels, task.preprocessing)
        )
    _require(
        _distance([inference.load(workdir).features(pixels)], [wanted.pooled]) <= tolerance,
        "vit_jax.load gives other features than the trained backbone does with grid=True.",
    )
