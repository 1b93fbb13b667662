"""Keeps compiled steps on disk, so that a resumed run or a sweep's next trial starts at once."""

import contextlib
import logging
import os
from collections.abc import Iterator

import jax
from jax.experimental.compilation_cache import compilation_cache

from vit_jax import environment, storage
from vit_jax.runtime import hosts

log = logging.getLogger(__name__)
_SHARING_SECONDS = 3  # A wrong "no" only costs compile time.
_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"


def enable_cache() -> None:
    """JAX_COMPILATION_CACHE_DIR, which may be a gs:// path, takes precedence. Every host must call this."""
    if _folder() is None:
        with contextlib.suppress(OSError):  # A read-only home only costs compile time.
            folder = environment.cache_dir("compiled")
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
    several_hosts = jax.process_count() > 1
    if several_hosts or "://" in (_folder() or ""):
        # XLA's GPU autotuner cannot open a bucket. And hosts share out the tuning, so one that found its
        # results on disk would leave the others waiting.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if several_hosts and any(folders := hosts.gather(_folder())) and not _is_shared(folders):
        # Only host 0 writes the cache. It alone would skip compiling, and on GPUs the rest would wait for
        # its share of the tuning for ever.
        _switch(False)
        log.info(
            "The hosts do not share a compilation cache, so none is used. To resume faster, set"
            " JAX_COMPILATION_CACHE_DIR to one gs:// path or shared folder on all of them."
        )


@contextlib.contextmanager
def keeping_every_program() -> Iterator[None]:
    """For work that will ask for its programs again. JAX keeps only those that took a second to compile."""
    before = jax.config.values[_THRESHOLD]
    jax.config.update(_THRESHOLD, before if _THRESHOLD.upper() in os.environ else 0.0)
    try:
        yield
    finally:
        jax.config.update(_THRESHOLD, before)


@contextlib.contextmanager
def without_cache() -> Iterator[None]:
    was_on = jax.config.values["jax_enable_compilation_cache"]
    _switch(False)
    try:
        yield
    finally:
        _switch(was_on)


def _switch(on: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", on)
    compilation_cache.reset_cache()  # JAX reads that setting once.


def _folder() -> str | None:
    settings = jax.config.values
    return settings["jax_compilation_cache_dir"] if settings["jax_enable_compilation_cache"] else None


def _is_shared(folders: list[str | None]) -> bool:
    if not all(folders):
        return False
    if any("://" in str(folder) for folder in folders):
        return len(set(folders)) == 1
    own = storage.as_path(_folder() or "")
    return hosts.on_lead(lambda: os.access(own, os.W_OK)) and not hosts.blind_to(own, _SHARING_SECONDS)
