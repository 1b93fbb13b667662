"""Process-wide settings that must be in place before JAX or TensorFlow is imported."""

import os
from pathlib import Path

_GOOGLE_PCI_VENDOR = "0x1ae0"


def set_defaults() -> None:
    """Quietens the native libraries. A variable that the user has set wins."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # oneDNN announces itself on stderr, and its rounding depends on the processor.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    # Otherwise etils imports TensorFlow to open any path.
    os.environ.setdefault("EPATH_USE_TF", "0")
    if "://" in os.environ.get("JAX_COMPILATION_CACHE_DIR", ""):
        # JAX would hand the path to XLA's GPU autotuner, which crashes on anything but a local folder.
        os.environ.setdefault("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "none")
    if not has_tpu_chips():
        keep_libtpu_offline()


def keep_libtpu_offline() -> None:
    """Otherwise it spends minutes asking a cloud metadata server for these, or complains that it has none."""
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")


def has_tpu_chips() -> bool:
    """Whether this machine has a TPU's device files. Other Google devices, such as disks, have none."""
    files = [*Path("/dev").glob("accel[0-9]*"), *Path("/dev/vfio").glob("[0-9]*")]
    vendors = Path("/sys/bus/pci/devices").glob("*/vendor")
    return bool(files) and any(vendor.read_text().strip() == _GOOGLE_PCI_VENDOR for vendor in vendors)


def cache_dir(purpose: str) -> Path:
    """A local folder for things that can be made again: compiled steps, scans, downloads."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vit-jax"
    return Path(os.environ.get("VIT_JAX_CACHE") or default) / purpose
