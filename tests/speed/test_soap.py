"""The rival optimizer in benchmarks/, against a plain loop."""

import jax
import numpy as np

from tests import learners
from tests.trees import assert_close
from vit_jax.training.optimizers import OptimizerSpec, create_optimizer

SOAP = "benchmarks.soap:soap"


def directions(gradients, beta=0.95, every=2):
    first, m, v = gradients[0], 0, 0
    factors = [(1 - beta) * first @ first.T, (1 - beta) * first.T @ first]
    left, _, right = np.linalg.svd(first)
    bases = [left, right.T]
    yield np.zeros_like(first)
    for t, g in enumerate(gradients[1:], 1):
        left, right = bases
        m, v = beta * m + (1 - beta) * g, beta * v + (1 - beta) * (left.T @ g @ right) ** 2
        yield left @ (left.T @ m @ right / (1 - beta**t) / (np.sqrt(v / (1 - beta**t)) + 1e-8)) @ right.T
        for axis, outer in enumerate((g @ g.T, g.T @ g)):
            factors[axis] = beta * factors[axis] + (1 - beta) * outer
            if t % every == 0:
                order = np.argsort(-np.diag(bases[axis].T @ factors[axis] @ bases[axis]))
                v, bases[axis] = v.take(order, axis), np.linalg.qr(factors[axis] @ bases[axis][:, order])[0]


def test_it_is_adam_in_shampoos_eigenbases():
    rng, shapes = np.random.default_rng(0), {"a": (4, 5), "b": (4, 5), "c": (3, 3)}
    gradients = {name: rng.standard_normal((6, *shape)) for name, shape in shapes.items()}
    params = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    spec = OptimizerSpec(SOAP, weight_decay=0.5, refresh_every=2)
    optimizer = create_optimizer(spec, lambda step: 0.1, shapes, hidden_matrices=shapes)
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    expected = {name: directions(each) for name, each in gradients.items()}
    for t in range(6):
        updates, state = update(
            {name: g[t].astype(np.float32) for name, g in gradients.items()}, state, params
        )
        assert_close(updates, {name: -0.1 * (next(each) + 0.5) for name, each in expected.items()}, 1e-4)


def test_it_trains_by_name():
    learner = learners.learner({"optimizer.name": SOAP, "optimizer.refresh_every": 2})
    state, batch, losses = learners.random_state(learner), learners.random_batch(learner), []
    for _ in range(5):
        state, metrics = learner.step(state, batch)
        losses.append(float(metrics["loss"]))
    assert losses[-1] < losses[0]
