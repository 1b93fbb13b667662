"""Keeps compiled steps on disk, so that a resumed run or a sweep's next trial starts at once."""

import contextlib

import jax

from vit_jax import environment


def enable_cache() -> None:
    """JAX_COMPILATION_CACHE_DIR, which may be a gs:// path, takes precedence."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        with contextlib.suppress(OSError):  # A read-only home only costs compile time.
            folder = environment.cache_dir("compiled")
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
