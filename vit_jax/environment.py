"""Process-wide settings that must be in place before JAX or TensorFlow is imported."""

import contextlib
import itertools
import os
import platform
import sys
from pathlib import Path

_GOOGLE_PCI_VENDOR = "0x1ae0"
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and any under Windows.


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


def restart_with_huge_pages() -> None:
    """Starts this program again, in the same process, if huge pages would speed up its work on the CPU.

    XLA maps a step's working memory afresh each time, and pays a page fault for every 4 kB. Many Linux
    systems give 2 MB pages only on request, and glibc reads the setting that makes it ask only at start-up.
    Keeping freed memory instead would need one heap for all threads, and would never give any back.
    """
    with contextlib.suppress(OSError):  # It only costs speed.
        if _needs_to_ask_for_huge_pages():
            restart_with_allocator(hugetlb=1)


def restart_with_allocator(**settings: int) -> None:
    """Starts this program again with these settings of glibc's malloc, unless the user has given any."""
    given = os.environ.get("GLIBC_TUNABLES", "")
    # glibc takes the variable away from a Python that has extra privileges, which would restart for ever.
    once = {"VIT_JAX_RESTARTED": str(os.getpid())}
    if "glibc.malloc." in given or once.items() <= os.environ.items():
        return
    if platform.libc_ver()[0] == "glibc" and sys.executable and own_program():
        tunables = [*filter(None, [given]), *(f"glibc.malloc.{key}={x}" for key, x in settings.items())]
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | once | {"GLIBC_TUNABLES": ":".join(tunables)})


def own_program() -> str | None:
    """The module or script that Python was started for, if that is what now runs as `__main__`.

    A notebook or a debugger runs other programs as `__main__`, and must not be restarted for them.
    """
    plain_flags = ("-u", "-s", "-B", "-E", "-I", "-O", "-P")
    first, second, *_ = *itertools.dropwhile(lambda word: word in plain_flags, sys.orig_argv[1:]), "", ""
    main = sys.modules["__main__"]
    if first == "-m":
        name = getattr(getattr(main, "__spec__", None), "name", None)
        return second if name in (second, f"{second}.__main__") else None
    script = getattr(main, "__file__", None)
    is_running = script and os.path.isfile(first) and os.path.abspath(first) == os.path.abspath(script)
    return Path(first).name if is_running else None


def _needs_to_ask_for_huge_pages() -> bool:
    library, version = platform.libc_ver()
    if library != "glibc" or [int(part) for part in version.split(".")[:2]] < [2, 35]:
        return False
    has_accelerator = has_tpu_chips() or any(map(os.path.exists, _GPU_FILES))
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator
    return on_cpu and "[madvise]" in _HUGE_PAGES.read_text()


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
