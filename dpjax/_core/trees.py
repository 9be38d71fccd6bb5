"""Addressing, naming and comparing the leaves of pytrees."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax

PyTree = Any
Path = str
"""A leaf's keys as `jax.tree_util.keystr` writes them, such as `['dense']['kernel']`."""


def by_path(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> dict[Path, Any]:
    """The leaves, in the tree's order."""
    return named_leaves(tree, "", is_leaf)


def from_paths(like: PyTree, leaves: Mapping[Path, Any]) -> PyTree:
    """A tree with the structure of `like`. JAX reorders dicts, so `leaves` may be in any order."""
    return map_named(lambda path, _: leaves[path], like, "")


def without(tree: PyTree, paths: Collection[Path]) -> PyTree:
    """`tree` with None at `paths`. The other leaves keep their paths."""
    return map_named(lambda path, x: None if path in paths else x, tree, "") if paths else tree


def overlaid(tree: PyTree, part: PyTree) -> PyTree:
    """`tree` with the leaves of `part`, which came from `without`."""
    return from_paths(tree, by_path(tree) | by_path(part))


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
