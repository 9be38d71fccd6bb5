"""Row gradients from a loss that knows nothing of them.

The traced loss is run again with a zero added to the rows that it looks up in a table. The gradient
with respect to those zeros is the table's, row by row.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._collectives.sparse import SparseRows, as_row_numbers
from dpjax._jaxpr.interpret import bind, interpret, recheckpoint, rescan
from dpjax._jaxpr.primitives import callee
from dpjax._train.cache import after_loading
from dpjax._world.compat import remat_params, scan_layout

Found = dict[tuple[int, int], Any]
"""By (position among a jaxpr's uses of tables, table): rows, or a `Found` of a nested jaxpr."""

_NESTED = -1


@dataclasses.dataclass(frozen=True)
class Table:
    """Stands for a parameter, perhaps cast, whose rows have not been looked up yet."""

    number: int
    array: jax.Array
    casts: tuple[Any, ...] = ()


class Unfollowable(Exception):
    def __init__(self, table: Table, use: str) -> None:
        self.number, self.use = table.number, use


def follow(jaxpr: Any, args: Sequence[Any], zeros: Found | None) -> tuple[list[Any], Found]:
    """Runs `jaxpr`, adding `zeros` to looked-up rows. Returns the results and the lookups."""
    results, found = _run(jaxpr, args, zeros)
    for result in results:
        if isinstance(result, Table):
            raise Unfollowable(result, "returned whole")
    return results, found


def lookups_of(found: Found, number: int) -> list[SparseRows]:
    rows = []
    for (_, table), entry in sorted(found.items()):
        if table == _NESTED:
            rows += lookups_of(entry, number)
        elif table == number:
            rows.append(entry)
    return rows


def _run(jaxpr: Any, args: Sequence[Any], zeros: Found | None) -> tuple[list[Any], Found]:
    found: Found = {}

    def rule(eqn: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        tables = [x for x in args if isinstance(x, Table)]
        if not tables:
            return bind(eqn, args)
        name, table = "remat2" if remat_params(eqn) else eqn.primitive.name, tables[0]
        if name == "convert_element_type" and jnp.issubdtype(eqn.params["new_dtype"], jnp.floating):
            return [dataclasses.replace(table, casts=(*table.casts, eqn.params["new_dtype"]))]
        if name == "copy":
            return [table]
        if name == "stop_gradient":
            return [functools.reduce(lax.convert_element_type, table.casts, table.array)]
        if name not in _RULES:
            raise Unfollowable(table, f"used whole, by {name}")
        key = len(found), table.number if name in ("gather", "dynamic_slice", "slice") else _NESTED
        results, found[key] = _RULES[name](eqn, args, None if zeros is None else zeros[key])
        return results

    return interpret(jaxpr, args, rule), found


def _nudged(
    eqn: core.JaxprEqn,
    args: list[Any],
    ids: jax.Array,
    zeros: SparseRows | None,
    arrange: Callable[[jax.Array], jax.Array],
) -> tuple[list[Any], SparseRows]:
    table = args[0]
    (rows,) = bind(eqn, [table.array, *args[1:]])
    blank = jnp.zeros((ids.size, *table.array.shape[1:]), rows.dtype)
    rows = rows + arrange(blank if zeros is None else zeros.values)
    for dtype in table.casts:
        rows = rows.astype(dtype)
    return [rows], SparseRows(ids.ravel(), blank, len(table.array))


def _gather(eqn: core.JaxprEqn, args: list[Any], zeros: Any) -> tuple[list[Any], SparseRows]:
    table, indices = args
    dims, shape = eqn.params["dimension_numbers"], table.array.shape
    whole_rows = tuple(eqn.params["slice_sizes"]) == (1, *shape[1:])
    if not whole_rows or 0 not in dims.start_index_map or dims.operand_batching_dims:
        raise Unfollowable(table, "indexed by something other than whole rows")
    indices = as_row_numbers(indices, -1, len(table.array))
    first = jnp.broadcast_to(jnp.array(dims.start_index_map) == 0, indices.shape)
    ids = indices[..., dims.start_index_map.index(0)]
    if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
        ids = jnp.clip(ids, 0, shape[0] - 1)
    else:  # The dense gradient drops what is out of range, even where the lookup clamps it.
        ids = jnp.where((ids >= 0) & (first | (indices == 0)).all(-1), ids, shape[0])
    out = eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
    kept = [out[d] for d in dims.offset_dims]

    def arrange(rows: jax.Array) -> jax.Array:
        rows = rows.reshape(*ids.shape, *kept)
        return jnp.moveaxis(rows, tuple(range(ids.ndim, rows.ndim)), dims.offset_dims)

    return _nudged(eqn, [table, after_loading(args[1], table.array, ids)], ids, zeros, arrange)


def _slice(eqn: core.JaxprEqn, args: list[Any], zeros: Any) -> tuple[list[Any], SparseRows]:
    table, (length, *rest) = args[0], eqn.params["slice_sizes"]
    if tuple(rest) != table.array.shape[1:]:
        raise Unfollowable(table, "indexed by something other than whole rows")
    start = as_row_numbers(jnp.asarray(args[1]), 0, len(table.array) - length)
    return _nudged(eqn, args, start + jnp.arange(length), zeros, lambda rows: rows)


def _static_slice(eqn: core.JaxprEqn, args: list[Any], zeros: Any) -> tuple[list[Any], SparseRows]:
    table, params = args[0], eqn.params
    if eqn.outvars[0].aval.shape[1:] != table.array.shape[1:]:  # type: ignore[attr-defined]
        raise Unfollowable(table, "indexed by something other than whole rows")
    stride = params["strides"][0] if params["strides"] else 1
    ids = jnp.arange(params["start_indices"][0], params["limit_indices"][0], stride, jnp.int32)
    return _nudged(eqn, args, ids, zeros, lambda rows: rows)


def _call(eqn: core.JaxprEqn, args: list[Any], zeros: Any) -> tuple[list[Any], Found]:
    return _run(eqn.params["jaxpr"], args, zeros)


def _remat(eqn: core.JaxprEqn, args: list[Any], zeros: Any) -> tuple[list[Any], Found]:
    return recheckpoint(eqn, lambda zeros: follow(callee(eqn), args, zeros))(zeros)


def _scan(eqn: core.JaxprEqn, args: list[Any], zeros: Any) -> tuple[list[Any], Found]:
    for x in args[scan_layout(eqn)[0] :]:
        if isinstance(x, Table):
            raise Unfollowable(x, "carried or scanned over by scan")
    return rescan(eqn, args, functools.partial(follow, eqn.params["jaxpr"]), zeros)


_RULES: dict[str, Callable[..., tuple[list[Any], Any]]] = {
    "gather": _gather,
    "dynamic_slice": _slice,
    "slice": _static_slice,
    "jit": _call,
    "remat2": _remat,
    "scan": _scan,
}
