"""Collecting per-row results from the devices, in data order, on every process."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from dpjax import host
from dpjax._core.trees import PyTree, map_named
from dpjax._data.batch import local_blocks
from dpjax._data.lengths import Padder, on_side

_Parts = dict[tuple[int, int, int], list[np.ndarray]]
"""Each leaf's real rows on one device, by their batch, their rank and their place in the batch."""


class RowOrder(NamedTuple):
    """What is needed of a batch to put its results in order, without its data."""

    mask: jax.Array
    by_rank: bool


class RowResults:
    """Collects per-row results.

    Each batch is copied to the host as it is added, and processes exchange them once.
    """

    def __init__(self, local: bool = False) -> None:
        """With `local`, each process ends up with only its own rows."""
        self._own: _Parts = {}
        self._batches, self._local, self._by_rank = 0, local, False

    def add(self, outputs: PyTree, rows: RowOrder) -> None:
        leaves, self._structure = jax.tree.flatten(outputs)
        blocks = [local_blocks(x) for x in leaves]
        # The mesh is in the order of the hosts, which need not be that of the ranks.
        rank = jax.process_index() if rows.by_rank else 0
        for start, real in local_blocks(rows.mask).items():
            self._own[self._batches, rank, start] = [block[start][real] for block in blocks]
        self._batches += 1
        self._by_rank |= rows.by_rank

    def _parts(self) -> _Parts:
        """The parts that this process returns."""
        if self._local and (self._by_rank or self._batches == 1):
            return self._own
        everyone = host.all_gather_object(self._own)
        parts = {at: x for own in everyone for at, x in own.items()}
        if not self._local:
            return parts
        # A process holds a piece of each batch. A step would put those pieces side by side, in an
        # order that depends on the number of processes. So each takes as many consecutive rows.
        start = sum(_count(own.values()) for own in everyone if min(own) < min(self._own))
        stop = start + _count(self._own.values())
        for at, leaves in sorted(parts.items()):
            parts[at] = [x[max(start, 0) : max(stop, 0)] for x in leaves]
            start, stop = start - _count([leaves]), stop - _count([leaves])
        return parts

    def joined(self, root: str, padder: Padder | None = None) -> PyTree:
        """All batches' rows in data order.

        Further axes that differ between batches are padded to the longest.

        They get the fill and the side of `padder`, or else zeros on the right.
        """
        parts = self._parts()

        def join(name: str, i: int) -> np.ndarray:
            blocks = [parts[place][i] for place in sorted(parts)]
            shapes = {x.shape[1:] for x in blocks}
            if len(set(map(len, shapes))) > 1:
                raise ValueError(f"{name} has rows of shapes {shapes}. Keep its number of axes.")
            longest = [max(lengths) for lengths in zip(*shapes, strict=True)]
            dtype = np.result_type(*{x.dtype for x in blocks})
            fill = padder.fill_of_result(name.removeprefix(root), dtype) if padder else 0
            whole, start = np.full((sum(map(len, blocks)), *longest), fill, dtype), 0
            for x in blocks:
                more = np.subtract(longest, x.shape[1:]).tolist()
                _, *widths = on_side(padder.side if padder else "right", more)
                within = (slice(a, n - b) for (a, b), n in zip(widths, longest, strict=True))
                whole[start : start + len(x), *within] = x
                start += len(x)
            return whole

        return map_named(join, self._structure.unflatten(range(self._structure.num_leaves)), root)


def _count(parts: Iterable[list[np.ndarray]]) -> int:
    return sum(len(leaves[0]) for leaves in parts if leaves)
