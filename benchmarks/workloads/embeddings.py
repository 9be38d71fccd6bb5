"""The sparse benchmark's model: a table, a linear read-out, and Adagrad."""

import numpy as np

WIDTH, LOOKUPS, RATE, BATCHES = 64, 4096, 0.05, 8
READ_OUT = np.linspace(-1, 1, WIDTH, dtype=np.float32)
START = 0.01  # Every entry of the table, so that no process has to make or send random gigabytes.


def batches(kind: str, rows: int, rank: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Ids and targets. Several, so that the rows are not all in the cache."""
    rng = np.random.default_rng(rank)
    shape = (BATCHES, LOOKUPS)
    ids = rng.integers(rows, size=shape)
    if kind == "zipf":
        ids = (rng.zipf(1.1, shape) - 1) % rows
    elif kind == "imbalanced" and rank:  # A hundredth of process 0's distinct ids.
        ids = ids[:, np.arange(LOOKUPS) % (LOOKUPS // 100)]
    return list(zip(np.int32(ids), np.float32(rng.normal(size=shape)), strict=True))
