"""Telling a progress bar which steps its loop has started.

The bar sees only batches and metrics, and neither says how much arithmetic a step does or which
number it has. No result depends on whether anything listens.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jax.sharding import Mesh

from dpjax._core.trees import PyTree


class Started(NamedTuple):
    """One call of a step, or of `value_and_grad`'s function, outside the user's own `jit`."""

    results: PyTree
    flops: Callable[[], float]
    """Counts the floating-point operations of its products, on each device."""
    mesh: Mesh


_listeners: list[Callable[[Started], None]] = []


@contextlib.contextmanager
def listening(listener: Callable[[Started], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def announce(results: PyTree, flops: Callable[[], float], mesh: Mesh) -> None:
    for listener in _listeners:
        listener(Started(results, flops, mesh))
