"""Imports TensorFlow and TFDS on first use, since that takes seconds, and keeps them off accelerators."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any


@functools.cache
def tensorflow() -> Any:
    import tensorflow as tf

    for kind in ("GPU", "TPU"):
        # If the calling program has already started TensorFlow, its choice stands.
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices([], kind)
    return tf


class _OnFirstUse:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools that look through a module's variables must not start it.
            raise AttributeError(name)
        return getattr(tensorflow(), name)


tf: Any = _OnFirstUse()


@functools.cache
def tensorflow_datasets() -> Any:
    tensorflow()
    import tensorflow_datasets as tfds

    return tfds


def unconverted(function: Callable[..., Any]) -> Any:
    """For tf.data, whose AutoGraph would rewrite every function that this one calls, taking seconds."""
    return tensorflow().autograph.experimental.do_not_convert(function)
