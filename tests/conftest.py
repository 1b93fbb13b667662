"""Runs before any test imports JAX: eight simulated devices, caches in the checkout, and no cloud."""

import gc
import importlib.metadata
import os
from pathlib import Path

import pytest

os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    CLOUDSDK_CORE_CHECK_GCE_METADATA="false",
    ALLOW_MULTIPLE_LIBTPU_LOAD="true",
    JAX_PLATFORMS="cpu",
    MPLBACKEND="Agg",
    ORT_DISABLE_TELEMETRY="1",  # Once imported, onnxruntime would report to its makers in the background.
)
CACHE = Path(__file__).parents[1] / ".cache"
os.environ.setdefault("VIT_JAX_CACHE", str(CACHE))
os.environ.setdefault("VIT_JAX_FEATURES_GB", "0")  # No test is served the features of another.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(CACHE / "compiled"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
# Tiny models spend their time compiling, not running.
XLA_FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    # The older emitters compile three times as fast. Later versions lack them, and abort on the flag.
    XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", XLA_FLAGS)
# The arrays are too small to share out, and the idle threads of these pools spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Imports and tracing make millions of objects and little garbage.
gc.set_threshold(100_000, 10, 10)

import vit_jax  # noqa: E402, F401, I001  (quietens TensorFlow)
import jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)


def pytest_runtest_setup():
    """Spares the full collections, which sweeps ask for, a walk through every library and earlier test."""
    gc.collect(1)
    gc.freeze()


@pytest.fixture
def one_device():
    from tests import runs

    with runs.on_one_device():
        yield
