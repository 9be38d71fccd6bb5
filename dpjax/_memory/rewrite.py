"""A traced loss, rewritten to need less memory for the same values and gradients."""

from typing import Any

import jax

from dpjax._core.trees import PyTree
from dpjax._memory.recompute import run_recomputing
from dpjax._memory.tiles import run_in_tiles


def leaner(jaxpr: Any, params: PyTree, recompute: str | bool, tile_bytes: int) -> Any:
    """`jaxpr`, with tiles and then checkpoints. Its first inputs are the leaves of `params`."""
    types, weights = jaxpr.in_avals, len(jax.tree.leaves(params))
    if tile_bytes:
        jaxpr = jax.make_jaxpr(lambda *args: run_in_tiles(jaxpr, args, tile_bytes))(*types)
    if isinstance(recompute, str):
        jaxpr = jax.make_jaxpr(lambda *args: run_recomputing(jaxpr, args, recompute, weights))(
            *types
        )
    return jaxpr
