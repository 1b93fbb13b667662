"""An optimizer of your own: vit-jax train --config=quickstart --config.optimizer.name=optimizer:signum"""

import optax


def signum(learning_rate, beta=0.9, weight_decay=0.0, mask=None):
    """Steps by the sign of the gradient's running mean. `mask` says which parameters decay."""
    return optax.chain(
        optax.ema(beta, debias=False),
        optax.scale_by_sign(),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )
