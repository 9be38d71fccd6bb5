"""Reading a dataset by index, and checking that every process has the same one.

A dataset is a pytree of arrays, or a *source*: anything with `len(data)` and `data[i]`.
"""

import collections
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from dpjax._core.agreement import checksum, require_same
from dpjax._core.trees import PyTree, map_named, named_leaves
from dpjax._data.rows import as_arrays, count_rows
from dpjax._host.exchange import exchange
from dpjax._host.objects import decode, encode

Read = Callable[[np.ndarray], PyTree]
_SAMPLED_ROWS = 16
SAME_DATA = (
    "Give batches the whole dataset, in one order, and the same arguments on every process. For "
    "data that each process loads for itself, use shard_batches."
)


def opened(data: Any) -> tuple[int, Read]:
    """The number of rows, and a function that reads some."""
    if _is_source(data):
        return len(data), functools.partial(_read_source, data)
    if isinstance(data, Iterator) or (hasattr(data, "__iter__") and not _has_rows(data)):
        raise TypeError(
            f"data is a {type(data).__name__}, whose rows cannot be read by index. "
            "Pass a loader or a generator to dpjax.shard_batches."
        )
    arrays = jax.tree.map(np.asarray, as_arrays(data, "data"))
    return count_rows(arrays, "data"), lambda ids: jax.tree.map(lambda x: x[ids], arrays)


def _has_rows(data: Any) -> bool:
    return hasattr(data, "__len__") and hasattr(data, "__getitem__")


def _is_source(data: Any) -> bool:
    if isinstance(data, list):  # A list of arrays is a pytree, as everywhere in JAX.
        return not data or np.ndim(data[0] if hasattr(data[0], "shape") else 0) == 0
    is_array = hasattr(data, "__array__") or isinstance(data, Mapping)
    return _has_rows(data) and not is_array and jax.tree_util.all_leaves([data])


def _read_source(source: Any, ids: np.ndarray) -> PyTree:
    def stack(name: str, *rows: np.ndarray) -> np.ndarray:
        for i, row in zip(ids, rows, strict=True):
            if row.shape != rows[0].shape:
                raise ValueError(
                    f"{name} has shape {rows[0].shape} in example {ids[0]} and {row.shape} in "
                    f"example {i}. Pad the examples to one shape."
                )
        return np.stack(rows)

    first, *rest = (as_arrays(source[i], f"data[{i}]") for i in ids.tolist())
    return map_named(stack, first, "data[i]", *rest)


class _Sample(NamedTuple):
    """Of one leaf, in the sampled rows."""

    checksum: str
    is_random: bool
    is_constant: bool
    tells_neighbours_apart: bool


def require_same_rows(data: Any, length: int, read: Read) -> None:
    """Compares a few rows between processes.

    A source may augment its rows at random. So each is read twice, and a leaf that changes on any
    process is left out. An augmentation that is seeded by the rank does not change, so for a source
    it is enough that one leaf tells the rows apart and is the same everywhere. It must tell
    neighbours apart: the labels of a dataset that is sorted by class are the same in every share.
    """

    def sample() -> dict[str, _Sample]:
        firsts = np.linspace(0, max(0, length - 2), _SAMPLED_ROWS // 2).astype(int).tolist()
        pairs = [(i, min(i + 1, length - 1)) for i in firsts]
        ids = [i for pair in pairs for i in pair]
        seen: Any = collections.defaultdict(lambda: collections.defaultdict(set))
        for i in ids * (2 if _is_source(data) else 1):
            for name, x in named_leaves(read(np.array([i])), "data").items():
                seen[name][i].add(checksum(x.tobytes()))
        return {
            name: _Sample(
                checksum("".join(min(row) for row in rows.values())),
                is_random=any(len(row) > 1 for row in rows.values()),
                is_constant=len(set().union(*rows.values())) == 1,
                tells_neighbours_apart=sum(rows[i] != rows[j] for i, j in pairs) > 1,
            )
            for name, rows in seen.items()
        }

    samples = list(map(decode, exchange(lambda: ({"call": "batches"}, encode(sample())))))
    random = {name for own in samples for name, x in own.items() if x.is_random}
    alike = [
        x
        for name, x in samples[0].items()
        if all(own.get(name) == x for own in samples) and not (x.is_constant or x.is_random)
    ]
    if _is_source(data) and any(x.tells_neighbours_apart for x in alike):
        return
    terms = {
        rank: {
            name: f"rows with checksum {x.checksum}"
            for name, x in own.items()
            if name not in random
        }
        for rank, own in enumerate(samples)
    }
    if not (_is_source(data) and alike):
        require_same(terms, SAME_DATA)
    elif any(own != terms[0] for own in terms.values()):
        warnings.warn(
            "the processes' examples differ, except in what is sorted, as labels may be. Unless "
            f"that is augmentation, most examples will never be used. {SAME_DATA}",
            stacklevel=3,
        )
