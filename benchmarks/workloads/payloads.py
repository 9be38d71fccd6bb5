"""What the gather benchmark sends, the same for JAX and PyTorch."""

from typing import Any

import numpy as np

WIDTH = 64
# The rows of each of four processes.
SIZES = {"skewed": [40_000, 100, 100, 100], "balanced": [10_075] * 4, "small": [50, 200, 0, 120]}


def rows(count: int, rank: int) -> np.ndarray:
    return np.random.default_rng(rank).random((count, WIDTH), np.float32)


def detections(nbytes: int, rank: int) -> Any:
    """Results as an evaluation has them: a list of dicts of arrays, of up to 100 kB each."""
    each = min(nbytes, 100_000)
    boxes = np.random.default_rng(rank).random(each // 4, np.float32)
    return [{"image": i, "boxes": boxes + i} for i in range(nbytes // each)]
