"""Reading a dataset by index.

A dataset is a pytree of arrays, or a *source*: anything with `len(data)` and `data[i]`.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from dpjax._core.trees import PyTree, map_named
from dpjax._data.rows import as_arrays, count_rows

Read = Callable[[np.ndarray], PyTree]


def opened(data: Any) -> tuple[int, Read]:
    """The number of rows, and a function that reads some."""
    if is_source(data):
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


def is_source(data: Any) -> bool:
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
