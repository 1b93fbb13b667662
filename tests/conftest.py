"""Runs before any test imports JAX: eight simulated devices, caches in the checkout, and no cloud."""

import os
from pathlib import Path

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
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(CACHE / "compiled"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
# Tiny models spend their time compiling, not running.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import vit_jax  # noqa: E402, F401, I001  (quietens TensorFlow)
import jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
