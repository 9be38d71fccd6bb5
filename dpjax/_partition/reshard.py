"""The one function that changes a value's placement."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from dpjax._core.placement import Flattened, Partial, Placement, Split


class Peers(Protocol):
    """The holders of a value's shards or terms: the parts of a batch, or the devices of a group."""

    def all_gather(self, values: list[Any], placements: list[Any]) -> list[Any]: ...

    def all_reduce(self, values: list[Any], placements: list[Any]) -> list[Any]: ...

    def own_shard(self, whole: Any, placement: Any) -> Any: ...

    def is_first(self) -> jax.Array: ...


def reshard(
    values: Sequence[Any], old: Sequence[Placement], new: Sequence[Placement], peers: Peers
) -> list[Any]:
    """`values` in their `new` placements. They go together, so that they can share collectives."""
    values = list(values)
    changed = [i for i in range(len(values)) if old[i] != new[i]]
    for kind, collective in ((Split | Flattened, peers.all_gather), (Partial, peers.all_reduce)):
        own = [i for i in changed if isinstance(old[i], kind)]
        wholes = collective([values[i] for i in own], [old[i] for i in own]) if own else []
        for i, whole in zip(own, wholes, strict=True):
            values[i] = whole
    for i in changed:
        if isinstance(new[i], Split | Flattened):
            values[i] = peers.own_shard(values[i], new[i])
        elif isinstance(new[i], Partial):  # Only one peer adds it, so that the sum is exact.
            values[i] = jnp.where(peers.is_first(), values[i], jnp.zeros_like(values[i]))
    return values


def neutral(op: str, dtype: Any) -> jax.Array:
    """The term that changes nothing in a `Partial(op)`."""
    if op == "sum" or dtype == jnp.bool_:
        return jnp.array(op == "min", dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.array(jnp.iinfo(dtype).min if op == "max" else jnp.iinfo(dtype).max, dtype)
    finite = dtype.itemsize == 1  # Most 8-bit floats have no infinity.
    largest = float(jnp.finfo(dtype).max) if finite else jnp.inf
    return jnp.array(-largest if op == "max" else largest, dtype)


COMBINE: dict[str, Any] = {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}
"""How two terms of a `Partial` combine, by its `op`."""
