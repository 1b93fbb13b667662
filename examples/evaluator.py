"""An evaluator of your own: vit-jax train --config=quickstart --config.evaluators.use=evaluator:Brier"""

import jax

from vit_jax.evaluation.evaluator import Evaluator


class Brier(Evaluator):
    def __init__(self, config, context):
        super().__init__(config, context)

        def squared_error(variables, images, labels):
            probabilities = jax.nn.softmax(context.model.apply(variables, images))
            truth = jax.nn.one_hot(labels, probabilities.shape[-1])
            return {"error": ((probabilities - truth) ** 2).sum(-1)}

        self.forward = context.forward(squared_error)

    @property
    def metrics(self):
        return {"brier": "low"}

    def score(self, variables, split, tick):
        return {"brier": self.forward(variables, split, tick)["error"].mean()}
