"""Users' data as pytrees of arrays with a common first axis."""

import numbers
import os
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from dpjax._core.checks import narrow
from dpjax._core.dtypes import is_key
from dpjax._core.trees import PyTree, listing, map_named, named_leaves


def _is_text(node: Any) -> bool:
    """Whether `node` is text, or a column of it in which some entries may be missing."""
    if isinstance(node, str | bytes | os.PathLike):
        return True
    if isinstance(node, np.ndarray) and node.dtype != object:
        return node.dtype.kind in "UST"
    if not isinstance(node, list | tuple | np.ndarray):
        return False
    entries = node.ravel() if isinstance(node, np.ndarray) else node
    if not isinstance(node, tuple) and len(entries) and all(x is None for x in entries):
        return True
    present = (x for x in entries if not _is_gap(x))
    is_entry = _is_text if isinstance(node, tuple) else _is_text_record
    return is_entry(next(present, 0)) and all(map(is_entry, present))


def _is_text_record(node: Any) -> bool:
    """Whether `node` is text or a dict of text, as a turn of a chat is.

    A list of those counts as one leaf, or each number of turns would give a pytree of its own.
    """
    if isinstance(node, Mapping):
        return all(_is_gap(x) or _is_text_record(x) for x in node.values())
    return _is_text(node)


def _is_gap(x: Any) -> bool:
    return x is None or (isinstance(x, float) and x != x) or (isinstance(x, list) and not x)


def _is_column(node: Any) -> bool:
    """Whether `node` is a list, perhaps of lists, of numbers, and so stands for an array."""
    if not isinstance(node, list):
        return False
    first = node[0] if node else 0
    return (isinstance(first, numbers.Number | np.generic) and not _is_text(first)) or _is_column(
        first
    )


def as_arrays(tree: PyTree, root: str) -> PyTree:
    """`tree` with lists, tensors and series as NumPy arrays, and None in the place of text.

    Nothing is copied that need not be.
    """

    def convert(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
            return leaf
        if isinstance(leaf, Mapping):  # One that JAX does not know: a tokenizer's, or an .npz file.
            return as_arrays(dict(leaf), root + jax.tree_util.keystr(path))
        try:
            return None if _is_text(leaf) or _is_text(array := np.asarray(leaf)) else array
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{root}{jax.tree_util.keystr(path)} is not an array that NumPy can read ({error}) "
                "Pad its rows to one shape, and pass tensors on the CPU, in a dtype that NumPy has."
            ) from None

    return jax.tree.map_with_path(convert, tree, is_leaf=lambda x: _is_column(x) or _is_text(x))


def count_rows(tree: PyTree, root: str) -> int:
    leaves = jax.tree.leaves(tree)
    if not leaves:
        raise ValueError(
            f"the {root} holds no arrays. Pass a pytree of arrays, one row an example."
        )
    if leaves[0].shape and all(x.shape[:1] == leaves[0].shape[:1] for x in leaves):
        return leaves[0].shape[0]
    named = named_leaves(tree, root)
    counts = [f"{name}: {x.shape[0] if x.shape else 'a scalar'}" for name, x in named.items()]
    raise ValueError(
        f"the {root}'s leaves disagree on the number of rows:{listing(counts)}"
        "Every leaf needs the same first axis. Pass values that have no rows as extra=."
    )


def own_rows(batch: PyTree) -> PyTree:
    """The checked rows of `batch`, copied so that a loader may reuse its buffers."""

    def own(name: str, x: Any) -> Any:
        if is_key(x):
            raise TypeError(f"{name} is a random key. Use ctx.key, or pass jax.random.key_data(x).")
        if isinstance(x, jax.Array):
            return x
        small = narrow(name, x)
        return x.copy() if small is x else small

    rows = as_arrays(batch, "batch")
    count_rows(rows, "batch")
    return map_named(own, rows, "batch")


def row_count(rows: PyTree) -> int:
    return jax.tree.leaves(rows)[0].shape[0]


def row_types(rows: PyTree, any_length: Collection[str] = ()) -> dict[str, str]:
    """What one row of each leaf is, by name."""

    def shape(name: str, x: Any) -> str:
        return ", ".join("*" if name in any_length else str(n) for n in x.shape[1:])

    named = named_leaves(rows, "batch")
    return {name: f"rows of {x.dtype}[{shape(name, x)}]" for name, x in named.items()}


def repeat_to(x: Any, size: int) -> Any:
    """`x` padded with its own rows. Zeros would be NaN in a model that normalises its input."""
    if len(x) == size:
        return x
    if len(x) == 0:
        return np.zeros((size, *x.shape[1:]), x.dtype)
    return x[np.arange(size) % len(x)]
