"""Naming and comparing the leaves of pytrees, for error messages."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

PyTree = Any


def named_leaves(
    tree: PyTree, root: str, is_leaf: Callable[[Any], bool] | None = None
) -> dict[str, Any]:
    """The leaves by the names a user would type, such as `batch['image']`."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf)
    return {root + jax.tree_util.keystr(path): leaf for path, leaf in leaves}


def map_named(fn: Callable[..., Any], tree: PyTree, root: str, *rest: PyTree) -> PyTree:
    """`jax.tree.map` with each leaf's name as the first argument."""
    return jax.tree.map_with_path(
        lambda path, *leaves: fn(root + jax.tree_util.keystr(path), *leaves), tree, *rest
    )


def describe(tree: PyTree, root: str) -> dict[str, str]:
    """Each leaf's dtype and shape, by name."""
    return {name: f"{x.dtype}{list(x.shape)}" for name, x in named_leaves(tree, root).items()}


def differences(left: Mapping[str, str], right: Mapping[str, str]) -> list[tuple[str, str, str]]:
    """(name, left, right) for every name on which two descriptions disagree."""
    pairs = [(k, left.get(k, "absent"), right.get(k, "absent")) for k in {**left, **right}]
    return [pair for pair in pairs if pair[1] != pair[2]]


def listing(lines: Iterable[str], most: int = 12) -> str:
    """Indented lines for the middle of an error message."""
    lines = list(lines)
    if len(lines) > most:
        lines[most:] = [f"and {len(lines) - most} more"]
    return "".join(f"\n  {line}" for line in lines) + "\n"


def is_key(x: Any) -> bool:
    is_jax = isinstance(x, jax.Array | jax.ShapeDtypeStruct)
    return is_jax and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_inexact(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, np.inexact)


def is_numeric(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, np.number) or dtype == np.bool_
