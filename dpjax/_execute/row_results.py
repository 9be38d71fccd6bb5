"""Collecting per-row results from the devices, in data order, on every process."""

from typing import NamedTuple

import jax
import numpy as np

from dpjax import host
from dpjax._core.trees import PyTree, map_named
from dpjax._data.batch import local_blocks
from dpjax._data.lengths import Padder, on_side


class RowOrder(NamedTuple):
    """What is needed of a batch to put its results in order, without its data."""

    mask: jax.Array
    by_rank: bool


class RowResults:
    """Collects per-row results.

    Each batch is copied to the host as it is added, and processes exchange them once.
    """

    def __init__(self) -> None:
        self._own: dict[tuple[int, int, int], list[np.ndarray]] = {}
        self._batches = 0

    def add(self, outputs: PyTree, rows: RowOrder) -> None:
        leaves, self._structure = jax.tree.flatten(outputs)
        blocks = [local_blocks(x) for x in leaves]
        # The mesh is in the order of the hosts, which need not be that of the ranks.
        rank = jax.process_index() if rows.by_rank else 0
        for start, real in local_blocks(rows.mask).items():
            self._own[self._batches, rank, start] = [block[start][real] for block in blocks]
        self._batches += 1

    def joined(self, root: str, padder: Padder | None = None) -> PyTree:
        """All batches' rows in data order.

        Further axes that differ between batches are padded to the longest.

        They get the fill and the side of `padder`, or else zeros on the right.
        """
        parts = {at: x for own in host.all_gather_object(self._own) for at, x in own.items()}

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
