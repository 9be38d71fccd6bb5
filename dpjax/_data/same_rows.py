"""Refusing processes that all pass the same rows, each of which would then count several times.

Equal batches alone prove nothing, since the data may be constant. So the processes compare a
checksum of each batch until one differs, or until the equal ones have shown enough variety.
Processes that shuffle one loader differently have no equal batches, so a short first pass is
compared as a set of rows too.
"""

import zlib

import jax
import numpy as np

from dpjax import host
from dpjax._core.trees import PyTree
from dpjax._data.rows import row_count
from dpjax._runtime.world import init

_MOST_BATCHES = 32
_MOST_ROWS = 64
_PASS_ROWS, _PASS_BYTES = 2**14, 2**26
SAME_ROWS = (
    "every process has read the same rows, so each would count once for every process. Give each "
    "process its own share: data[world.rank :: world.size], PyTorch's DistributedSampler, or "
    "Grain's shard options. Or pass the whole dataset to dpjax.batches."
)


class SameRows:
    """Watches the first batches from one source. All processes come to the same conclusions."""

    def __init__(self, by_row: bool) -> None:
        """Starts to watch.

        With `by_row`, three different rows are enough variety, and otherwise four different
        batches.

        The second suits arrays that a step is given directly, where one batch may be a test's.
        """
        self._by_row, self._left = by_row, _MOST_BATCHES
        self._seen: set[int] = set()
        self._first_pass: list[int] | None = [] if by_row else None
        """The checksum of each row so far. None once there are too many, or the pass has ended."""
        self._bytes, self._has_compared_passes = 0, False

    def checksum(self, rows: PyTree) -> int:
        """Takes note of this process's next batch. The result is 0 once the watch is over."""
        if self._first_pass is not None:
            leaves = list(map(np.asarray, jax.tree.leaves(rows)))
            self._bytes += sum(x.nbytes for x in leaves)
            if self._bytes > _PASS_BYTES or len(self._first_pass) + row_count(rows) > _PASS_ROWS:
                self._first_pass = None
            else:
                self._first_pass += _row_checksums(leaves, row_count(rows))
        return _checksum(jax.tree.leaves(rows)) if self._left else 0

    def compare(self, checksums: np.ndarray, rows: PyTree) -> None:
        """Raises once all processes have passed the same batches, and those have varied enough.

        `checksums` has every process's checksum of this batch, and `rows` are this process's.
        """
        if (checksums != checksums[0]).any():
            self._left = 0
        if not self._left:
            return
        self._left -= 1
        leaves = list(map(np.asarray, jax.tree.leaves(rows)))
        if self._by_row:
            self._seen.update(_row_checksums(leaves, min(row_count(rows), _MOST_ROWS)))
        else:
            self._seen.add(_checksum(list(map(_unless_constant, leaves))))
        if len(self._seen) >= (3 if self._by_row else 4):
            self._left = 0
            raise ValueError(SAME_ROWS)

    def compare_passes(self) -> None:
        """At the end of the first pass, raises if all processes have read the same set of rows.

        Every process calls it.
        """
        if self._has_compared_passes or init().size == 1:
            return
        rows, self._first_pass, self._has_compared_passes = self._first_pass or [], None, True
        # A few values that repeat, such as labels, may well be the same in different shares.
        is_varied = len(set(rows)) > max(2, len(rows) // 2)
        own = _checksum([np.sort(rows)]) if is_varied else None
        if set(host.all_gather_object(own)) == {own} and own is not None:
            raise ValueError(SAME_ROWS)


def _row_checksums(leaves: list[np.ndarray], count: int) -> list[int]:
    return [_checksum([_unless_constant(x[row]) for x in leaves]) for row in range(count)]


def _unless_constant(x: np.ndarray) -> np.ndarray:
    """A constant array as one element, so that it is the same at every length."""
    x = np.ravel(x)
    return x[:1] if (x == x[:1]).all() else x


def _checksum(leaves: list[np.ndarray]) -> int:
    total = 1
    for x in leaves:
        total = zlib.crc32(np.asarray(x).tobytes(), total)
    return total
