"""Process-wide settings that must be in place before JAX or TensorFlow is imported."""

import os
from pathlib import Path


def set_defaults() -> None:
    """Quietens the native libraries. A variable that the user has set wins."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # oneDNN announces itself on stderr, and its rounding depends on the processor.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    # Otherwise etils imports TensorFlow to open any path.
    os.environ.setdefault("EPATH_USE_TF", "0")


def cache_dir(purpose: str) -> Path:
    """A local folder for things that can be made again: compiled steps, scans, downloads."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vit-jax"
    return Path(os.environ.get("VIT_JAX_CACHE") or default) / purpose
