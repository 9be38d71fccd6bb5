"""The gradient of an embedding table as rows, from a loss that knows nothing of that.

`jax.grad` of `table[ids]` is a dense array as large as the table. Instead, the traced loss is run
again with zeros added to the rows that it looks up. The gradient with respect to those zeros is the
table's gradient, row by row.

A *lookup site* is one operation that reads rows of a table, and its *probe* is those zeros.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._collectives.sparse_rows import SparseRows, as_row_numbers
from dpjax._core.dtypes import is_floating
from dpjax._core.trees import Path, PyTree, by_path, from_paths
from dpjax._embeddings.cpu_cache import after_loading
from dpjax._jaxpr import primitives
from dpjax._jaxpr.control_flow import bodies, rebuild
from dpjax._jaxpr.interpret import bind, interpret
from dpjax._jaxpr.primitives import Trait, has
from dpjax._partition.shards.gatherer import Gatherer
from dpjax._runtime.compat import scan_layout

LookupSites = dict[tuple[int, Path], Any]
"""The lookup sites by (order in a jaxpr, table).

Each is ids and a probe as `SparseRows`, or a nested jaxpr's sites.
"""

_NESTED = "nested"  # No path is spelled so.


@dataclasses.dataclass(frozen=True)
class Table:
    """Stands for a parameter, perhaps cast, whose rows have not been looked up yet."""

    path: Path
    array: jax.Array
    prefetch: bool = False
    casts: tuple[Any, ...] = ()


class NotOnlyLookedUp(Exception):
    def __init__(self, table: Table, use: str) -> None:
        self.path, self.use = table.path, use


def find_sites(jaxpr: Any, args: tuple[PyTree, ...], tables: Collection[Path]) -> LookupSites:
    """The shapes of the lookup sites. The first of `args` is the parameters."""

    def sites(params: PyTree, *rest: PyTree) -> LookupSites:
        return _follow(jaxpr, _marked(by_path(params), tables, rest), None)[1]

    return jax.eval_shape(sites, *args) if tables else {}


def grad_with_rows(
    jaxpr: Any,
    objective: Callable[[list[Any]], tuple[jax.Array, PyTree]],
    args: tuple[PyTree, ...],
    tables: Collection[Path],
    frozen: Collection[Path],
    gatherer: Gatherer,
    has_weight: Any,
) -> tuple[dict[Path, Any], PyTree]:
    """Differentiates `objective(jaxpr(*args))` as `jax.grad(has_aux=True)` does.

    The gradients of `tables` are `SparseRows`.
    """
    params, whole = by_path(args[0]), gatherer.whole(args[0])

    def run(dense: dict[Path, Any], probes: LookupSites) -> tuple[jax.Array, PyTree]:
        def follow(own: PyTree) -> tuple[list[Any], LookupSites]:
            # Prefetching reads parts of rows, for which a sharded table would be gathered.
            marked = _marked(by_path(own), tables, args[1:], prefetch=not gatherer.is_needed)
            return _follow(jaxpr, marked, probes)

        outputs, sites = gatherer.call(follow, from_paths(args[0], params | dense), has_weight)
        value, aux = objective(outputs)
        return value, (aux, sites)

    shapes = find_sites(jaxpr, (whole, *args[1:]), tables)
    probes = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    dense = {path: x for path, x in params.items() if path not in tables and path not in frozen}
    gradient = jax.grad(run, argnums=(0, 1), has_aux=True, allow_int=True)
    (grads, row_grads), (aux, sites) = gradient(dense, probes)
    for path in tables:
        table = by_path(whole)[path]
        indices = [rows.indices.ravel() for rows in lookups_of(sites, path)]
        values = [rows.values.reshape(-1, *table.shape[1:]) for rows in lookups_of(row_grads, path)]
        indices = indices or [jnp.zeros(0, jnp.int32)]
        values = values or [jnp.zeros((0, *table.shape[1:]), table.dtype)]
        grads[path] = SparseRows(jnp.concatenate(indices), jnp.concatenate(values), len(table))
    return grads, aux


def lookups_of(sites: LookupSites, path: Path) -> list[SparseRows]:
    rows = []
    for (_, table), entry in sorted(sites.items()):
        if table == _NESTED:
            rows += lookups_of(entry, path)
        elif table == path:
            rows.append(entry)
    return rows


def _marked(
    params: dict[Path, Any], tables: Collection[Path], rest: PyTree, prefetch: bool = False
) -> list[Any]:
    marked = [Table(path, x, prefetch) if path in tables else x for path, x in params.items()]
    return marked + jax.tree.leaves(rest)


def _follow(
    jaxpr: Any, args: Sequence[Any], probes: LookupSites | None
) -> tuple[list[Any], LookupSites]:
    """Runs `jaxpr`, adding the probes to looked-up rows. Returns the results and the sites."""
    results, sites = _run(jaxpr, args, probes)
    for result in results:
        if isinstance(result, Table):
            raise NotOnlyLookedUp(result, "returned whole")
    return results, sites


def _run(
    jaxpr: Any, args: Sequence[Any], probes: LookupSites | None
) -> tuple[list[Any], LookupSites]:
    sites: LookupSites = {}

    def rule(eqn: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        tables = [x for x in args if isinstance(x, Table)]
        if not tables:
            return bind(eqn, args)
        primitive, table = eqn.primitive, tables[0]
        if primitive is lax.convert_element_type_p and is_floating(eqn.outvars[0].aval):
            return [dataclasses.replace(table, casts=(*table.casts, eqn.params["new_dtype"]))]
        if primitive is lax.copy_p:
            return [table]
        if primitive is lax.stop_gradient_p:
            return [functools.reduce(lax.convert_element_type, table.casts, table.array)]
        is_nested = primitives.is_plain_call(eqn) or primitive is lax.scan_p
        follow = _nested if is_nested else _RULES.get(primitive)
        if follow is None:
            raise NotOnlyLookedUp(table, f"used whole, by {primitive}")
        key = len(sites), _NESTED if is_nested else table.path
        results, sites[key] = follow(eqn, args, None if probes is None else probes[key])
        return results

    return interpret(jaxpr, args, rule), sites


def _probed(
    eqn: core.JaxprEqn,
    args: list[Any],
    ids: jax.Array,
    probes: SparseRows | None,
    arrange: Callable[[jax.Array], jax.Array],
) -> tuple[list[Any], SparseRows]:
    table = args[0]
    (rows,) = bind(eqn, [table.array, *args[1:]])
    blank = jnp.zeros((ids.size, *table.array.shape[1:]), rows.dtype)
    rows = rows + arrange(blank if probes is None else probes.values)
    for dtype in table.casts:
        rows = rows.astype(dtype)
    return [rows], SparseRows(ids.ravel(), blank, len(table.array))


def _gather(eqn: core.JaxprEqn, args: list[Any], probes: Any) -> tuple[list[Any], SparseRows]:
    table, indices = args
    dims, shape = eqn.params["dimension_numbers"], table.array.shape
    whole_rows = tuple(eqn.params["slice_sizes"]) == (1, *shape[1:])
    if not whole_rows or 0 not in dims.start_index_map or dims.operand_batching_dims:
        raise NotOnlyLookedUp(table, "indexed by something other than whole rows")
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

    given = after_loading(args[1], table.array, ids) if table.prefetch else args[1]
    return _probed(eqn, [table, given], ids, probes, arrange)


def _slice(eqn: core.JaxprEqn, args: list[Any], probes: Any) -> tuple[list[Any], SparseRows]:
    table, (length, *rest) = args[0], eqn.params["slice_sizes"]
    if tuple(rest) != table.array.shape[1:]:
        raise NotOnlyLookedUp(table, "indexed by something other than whole rows")
    start = as_row_numbers(jnp.asarray(args[1]), 0, len(table.array) - length)
    return _probed(eqn, args, start + jnp.arange(length), probes, lambda rows: rows)


def _static_slice(eqn: core.JaxprEqn, args: list[Any], probes: Any) -> tuple[list[Any], SparseRows]:
    table, params = args[0], eqn.params
    if eqn.outvars[0].aval.shape[1:] != table.array.shape[1:]:  # type: ignore[attr-defined]
        raise NotOnlyLookedUp(table, "indexed by something other than whole rows")
    stride = params["strides"][0] if params["strides"] else 1
    ids = jnp.arange(params["start_indices"][0], params["limit_indices"][0], stride, jnp.int32)
    return _probed(eqn, args, ids, probes, lambda rows: rows)


def _nested(eqn: core.JaxprEqn, args: list[Any], probes: Any) -> tuple[list[Any], LookupSites]:
    """Follows tables into a call or a scan. Only an inlined call may return a table."""
    for x in args[scan_layout(eqn)[0] :] if eqn.primitive is lax.scan_p else ():
        if isinstance(x, Table):
            raise NotOnlyLookedUp(x, "carried or scanned over by scan")
    run = _run if has(eqn, Trait.PLAIN_CALL) else _follow
    return rebuild(eqn, args, lambda i, own, probes: run(bodies(eqn)[i], own, probes), probes)


_RULES: dict[core.Primitive, Callable[..., tuple[list[Any], Any]]] = {
    lax.gather_p: _gather,
    lax.dynamic_slice_p: _slice,
    lax.slice_p: _static_slice,
}
