"""The benchmark's parameters and data, in NumPy so that JAX and PyTorch start alike."""

import itertools

import numpy as np

ROWS = 32  # For each process.
RATE, MOMENTUM = 0.01, 0.9
WIDTHS = {"deep": [64] * 101, "wide": [1280] * 7}


def parameters(model: str) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    if model == "cnn":
        shapes = [(5, 5, 1, 16), (16,), (16,), (5, 5, 16, 32), (32,), (32,)]
        shapes += [(7 * 7 * 32, 128), (128,), (128, 10), (10,)]
    else:
        shapes = [s for a, b in itertools.pairwise(WIDTHS[model]) for s in ((a, b), (b,))]
    return [
        np.float32(rng.normal(size=s) / np.sqrt(np.prod(s[:-1]) if s[1:] else 100)) for s in shapes
    ]


def rows(model: str, rank: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng([1, rank])
    shape = (28, 28, 1) if model == "cnn" else (WIDTHS[model][0],)
    return np.float32(rng.normal(size=(ROWS, *shape))), np.int32(rng.integers(10, size=ROWS))
