"""Enlarges the logits of patches to those of pixels, bilinearly, as PyTorch does with align_corners=False."""

from typing import Any

import numpy as np

_MOST_LOGITS = 2**22  # That are held at once.


def _weights(old: int, new: int) -> np.ndarray:
    """[new, old]."""
    centres = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
    return np.maximum(1 - abs(centres[:, None] - np.arange(old)), 0).astype(np.float32)


def enlarge(logits: Any, size: tuple[int, ...], rows: slice = slice(None)) -> Any:
    """[..., rows, columns, classes] to [..., classes, height, width], in NumPy or in JAX."""
    planes = logits.__array_namespace__().moveaxis(logits, -1, -3)
    return _weights(planes.shape[-2], size[0])[rows] @ planes @ _weights(planes.shape[-1], size[1]).T


def likeliest(logits: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """uint8 [height, width]: each pixel's class, from one image's logits."""
    step = max(_MOST_LOGITS // (size[1] * logits.shape[-1]), 1)
    bands = (enlarge(logits, size, slice(top, top + step)) for top in range(0, size[0], step))
    return np.concatenate([band.argmax(axis=0).astype(np.uint8) for band in bands])
