"""Refusing processes that all pass the same rows, each of which would then count several times.

Equal batches alone prove nothing, since the data may be constant. So the processes compare a
checksum of each batch until one differs, or until the equal ones have shown enough variety.
"""

import zlib

import jax
import numpy as np

from dpjax._core.trees import PyTree
from dpjax._data.rows import row_count

_MOST_BATCHES = 32
_MOST_ROWS = 64
SAME_ROWS = (
    "every process has read the same rows, so each would count once for every process. Give each "
    "process its own share: data[world.rank :: world.size], PyTorch's DistributedSampler, or "
    "Grain's shard options. Or pass the whole dataset to dpjax.batches."
)


class SameRows:
    """Watches the first batches from one source. All processes come to the same conclusions."""

    def __init__(self, by_row: bool) -> None:
        """With `by_row`, three different rows are variety, and otherwise eight different batches.

        The second suits arrays that a step is given directly, where one batch may be a test's.
        """
        self._by_row, self._left = by_row, _MOST_BATCHES
        self._seen: set[int] = set()

    def checksum(self, rows: PyTree) -> int:
        """0 once the watch is over."""
        return _checksum(jax.tree.leaves(rows)) if self._left else 0

    def compare(self, checksums: np.ndarray, rows: PyTree) -> None:
        """`checksums` are all processes', and `rows` this one's."""
        if (checksums != checksums[0]).any():
            self._left = 0
        if not self._left:
            return
        self._left -= 1
        leaves = list(map(np.asarray, jax.tree.leaves(rows)))
        parts = range(min(row_count(rows), _MOST_ROWS)) if self._by_row else [slice(None)]
        self._seen |= {_checksum([_unless_constant(x[part]) for x in leaves]) for part in parts}
        if len(self._seen) >= (3 if self._by_row else 8):
            self._left = 0
            raise ValueError(SAME_ROWS)


def _unless_constant(x: np.ndarray) -> np.ndarray:
    """A constant array as one element, so that it is the same at every length."""
    x = np.ravel(x)
    return x[:1] if (x == x[:1]).all() else x


def _checksum(leaves: list[np.ndarray]) -> int:
    total = 1
    for x in leaves:
        total = zlib.crc32(np.asarray(x).tobytes(), total)
    return total
