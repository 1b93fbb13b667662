"""Keeps the compiler's answers on disk: each takes minutes, and JAX's own cache needs the real devices."""

import contextlib
import gzip
import hashlib
import importlib.metadata
import json
import os
from collections.abc import Callable
from typing import Any

from vit_jax import environment, storage


def key(*inputs: str) -> str:
    versions = [importlib.metadata.version(name) for name in ("jaxlib", "libtpu")]
    everything = [*inputs, *versions, os.environ.get("LIBTPU_INIT_ARGS", "")]
    return hashlib.sha256(json.dumps(everything).encode()).hexdigest()


def remember(name: str, compute: Callable[[], Any]) -> Any:
    """The JSON value kept under `name`, computed first if need be."""
    path = environment.cache_dir("plans") / f"{name}.json.gz"
    with contextlib.suppress(OSError, EOFError, ValueError):
        return json.loads(gzip.decompress(path.read_bytes()))
    value = compute()
    with contextlib.suppress(OSError):  # A read-only home only costs time.
        path.parent.mkdir(parents=True, exist_ok=True)
        storage.write_whole(path, gzip.compress(json.dumps(value).encode(), compresslevel=3))
    return value
