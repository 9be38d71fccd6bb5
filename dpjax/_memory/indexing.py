"""Telling the rules that `x[jnp.arange(n), ids]` reads each position by itself.

JAX traces it to a gather with two indices, which could read anywhere. If one of them only counts
along an axis, the gather equals one that has that axis as a batch axis.
"""

from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from dpjax._jaxpr.atoms import rank_of, shape_of
from dpjax._jaxpr.programs import Program


def with_batched_gathers(program: Program) -> Program:
    makers = {v: eqn for eqn in program.eqns for v in eqn.outvars}
    eqns = (
        _batched(eqn, makers) if eqn.primitive is lax.gather_p else [eqn] for eqn in program.eqns
    )
    return program._replace(eqns=[eqn for own in eqns for eqn in own])


def _batched(gather: core.JaxprEqn, makers: dict[Any, Any]) -> list[core.JaxprEqn]:
    """Equations that give the gather's result, with a batch axis for each index that counts."""
    (array, indices), dims = gather.invars, gather.params["dimension_numbers"]
    joined = None if isinstance(indices, core.Literal) else makers.get(indices)
    is_joined = joined is not None and joined.primitive is lax.concatenate_p
    if not (joined and is_joined and len(joined.invars) == len(dims.start_index_map)):
        return [gather]
    if joined.params["dimension"] != rank_of(indices) - 1:
        return [gather]
    batch = dict(zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True))
    others = {}
    for axis, index in zip(dims.start_index_map, joined.invars, strict=True):
        along = _counts_along(index, makers) if axis in dims.collapsed_slice_dims else None
        is_free = along is not None and along not in batch.values()
        if is_free and shape_of(index)[along or 0] == shape_of(array)[axis]:
            batch[axis] = along
        else:
            others[axis] = index
    if not 0 < len(others) < len(joined.invars):
        return [gather]
    fewer = core.Var(indices.aval.update(shape=(*shape_of(indices)[:-1], len(others))))
    dims = dims._replace(
        collapsed_slice_dims=tuple(d for d in dims.collapsed_slice_dims if d not in batch),
        start_index_map=tuple(others),
        operand_batching_dims=tuple(sorted(batch)),
        start_indices_batching_dims=tuple(batch[d] for d in sorted(batch)),
    )
    params = gather.params | {"dimension_numbers": dims, "indices_are_sorted": False}
    return [
        joined.replace(invars=list(others.values()), outvars=[fewer]),
        gather.replace(invars=[array, fewer], params=params),
    ]


def _counts_along(atom: Any, makers: dict[Any, Any]) -> int | None:
    """The axis along which the value is 0, 1, 2 and so on, if it is the same along all others."""
    if isinstance(atom, core.Literal):
        if not isinstance(atom.val, np.ndarray):
            return None
        counters: Any = enumerate(np.indices(atom.val.shape, sparse=True))
        return next((d for d, counter in counters if (atom.val == counter).all()), None)
    if (eqn := makers.get(atom)) is None:
        return None
    if eqn.primitive is lax.iota_p:
        return eqn.params["dimension"]
    if eqn.primitive is lax.convert_element_type_p and atom.aval.dtype.itemsize >= 4:
        return _counts_along(eqn.invars[0], makers)
    if eqn.primitive is lax.broadcast_in_dim_p:
        if (axis := _counts_along(eqn.invars[0], makers)) is None:
            return None
        new = int(eqn.params["broadcast_dimensions"][axis])
        return new if shape_of(atom)[new] == shape_of(eqn.invars[0])[axis] else None
    if eqn.primitive is lax.select_n_p and not isinstance(eqn.invars[0], core.Literal):
        # JAX wraps negative indices, and a counter has none.
        test, index = makers.get(eqn.invars[0]), eqn.invars[1]
        if test and test.primitive is lax.lt_p and _is_same(test.invars[0], index):
            is_zero = isinstance(test.invars[1], core.Literal) and not np.any(test.invars[1].val)
            return _counts_along(index, makers) if is_zero else None
    return None


def _is_same(a: Any, b: Any) -> bool:
    return a is b or getattr(a, "val", a) is getattr(b, "val", b)
