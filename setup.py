"""Packaging. Tool settings are in pyproject.toml, tested versions in constraints.txt."""

import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (ROOT / "vit_jax/__init__.py").read_text())[0]
# The small CPU-only build exists for x86 Linux and Windows alone.
HAS_CPU_BUILD = "(platform_machine == 'x86_64' or platform_machine == 'AMD64') and sys_platform != 'darwin'"
NO_CPU_BUILD = "(platform_machine != 'x86_64' and platform_machine != 'AMD64') or sys_platform == 'darwin'"

setup(
    name="vit-jax",
    version=VERSION,
    description="Vision Transformers in JAX: pre-training, self-supervision, fine-tuning and distillation.",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["vit_jax", "vit_jax.*"]),
    py_modules=["vit_jax_start"],
    package_data={"vit_jax": ["py.typed"], "": ["*.txt", "*.sh", "*.html", "*.css", "*.json"]},
    entry_points={"console_scripts": ["vit-jax = vit_jax_start:main"]},
    install_requires=[
        "jax>=0.10.2",
        "flax>=0.11.2",
        "optax>=0.2.9",
        "orbax-checkpoint>=0.12.12",  # Earlier ones fail at the first save of a resumed run.
        "tensorflow-datasets>=4.9.10",
        "ml_collections>=1.1.0",
        "clu>=0.0.12",
        f"tensorflow-cpu>=2.21; {HAS_CPU_BUILD}",
        f"tensorflow>=2.21; {NO_CPU_BUILD}",
        "tensorboard",  # CLU imports it without declaring it.
        "importlib_resources",  # So does TFDS.
        "protobuf>=6.31.1",
        "beautifulsoup4",  # For its decoder of text files.
        "etils[epath]",
        "filelock>=3.30",
        "gcsfs",
        "huggingface_hub",
        "jinja2",
        "joblib>=1.4",
        "matplotlib",
        "numpy<2.6",  # TensorFlow 2.22 fails at its import with 2.6, and sets no limit itself.
        "openpyxl",
        "packaging",
        "pillow>=11",
        "pyarrow>=16",
        "pydantic>=2.10",
        "pyyaml",
        "requests",
        "safetensors",
        "scikit-learn",
        "scipy",
        "threadpoolctl",
        "tqdm",
    ],
    extras_require={
        "tpu": ["jax[tpu]"],
        "cuda": ["jax[cuda13]"],
        "onnx": ["onnx"],
        "wandb": ["wandb>=0.32"],
        "heic": ["pillow-heif"],
        "dev": [
            "build",
            "ipykernel",
            "mypy",
            "nbclient",
            "nbformat",
            "onnx",
            "onnxruntime",
            "open_clip_torch",
            "peft",
            "pillow-heif",
            "psutil",
            "pytest",
            "pytest-xdist",
            "ruff",
            "setuptools",
            "timm",
            "torch",
            "transformers",
            "wandb>=0.32",
        ],
    },
)
