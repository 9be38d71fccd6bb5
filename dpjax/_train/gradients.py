"""The global gradient: local sums, one fused reduction, one division."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dpjax._collectives.low_rank import Arrays, Memory, approximate
from dpjax._collectives.plan import Way
from dpjax._collectives.sparse import is_sparse, map_values, sparse_all_reduce
from dpjax._data.batch import Batch
from dpjax._train import model_state as states
from dpjax._train.local import Local, Sums, local_sums
from dpjax._train.objective import Mean, Output, is_mean
from dpjax._train.options import Options
from dpjax._train.program import Report
from dpjax._train.sending import Routes, Sent, routes_of, send, sent_by_layer
from dpjax._trees import PyTree, named_leaves
from dpjax._world.join import AXIS


class Gradients(NamedTuple):
    output: Output
    grads: PyTree
    """NaN when the total weight is zero. A leaf may be `SparseRows` or a `Piece`."""
    tables: dict[int, str]
    report: Report
    counts: jax.Array | bool
    """Whether the total weight is not zero: plain True where that is known beforehand."""
    memory: Memory | None
    routes: Routes


def global_gradients(
    loss_fn: Callable[..., Any],
    options: Options,
    params: PyTree,
    model_state: PyTree,
    key: jax.Array,
    batch: Batch,
    memory: Memory | None = None,
) -> Gradients:
    """Runs on each device, and gives all of them the same results."""
    routes = routes_of(params, options, memory.errors if memory else ())
    local = local_sums(loss_fn, params, model_state, key, batch, options, routes)
    loss, own_state = local.loss, local.model_state
    state = states.contribution(own_state, loss.state_changes, loss.state_varies, local.sums.rows)
    (sums, state), sent = _reduce(local, state, routes)
    if local.tables.by_rows:
        # Whatever reads a table must end before its update, or XLA copies the table.
        sums, state, own_state = lax.optimization_barrier((sums, state, own_state))

    weight, structure = sums.loss.weight, jax.tree.structure(params)
    factor = 1 if local.scale is None else local.scale / weight
    grads = [map_values(lambda x: x * factor, g) for g in structure.flatten_up_to(sums.grads)]
    if memory:
        grads, memory, factors = _low_rank(grads, memory, routes, params)
        sent += factors
    grads = jax.tree.map(
        lambda p, g: map_values(lambda x: x.astype(p.dtype), g), params, structure.unflatten(grads)
    )
    output = Output(
        sums.loss.value(),
        weight,
        jax.tree.map(Mean.value, sums.metrics, is_leaf=is_mean),
        states.merged(model_state, own_state, state, loss.state_varies, sums.rows),
    )
    report = Report(loss.blind, sent, local.tables.warnings)
    counts = True if batch._filled and not loss.weighted else weight != 0
    return Gradients(output, grads, local.tables.paths, report, counts, memory, routes)


def _reduce(
    local: Local, state: PyTree, routes: Routes
) -> tuple[tuple[Sums, PyTree], tuple[Sent, ...]]:
    named = named_leaves(local.sums, "", is_sparse) | named_leaves(state, ".model_state")
    names = [name[1:] for name in named]
    parts, structure = jax.tree.flatten((local.sums, state), is_sparse)
    ways = {n: routes.ways[n] for n in local.order if n in routes.ways and n not in local.layered}
    # The weight goes last, so every update waits for the backward pass to end. Otherwise XLA copies
    # the parameters that it overwrites, and on the CPU makes the pass wait for buckets' memory.
    ways |= dict.fromkeys(range(len(local.order), len(parts)), Way())
    dense = [jnp.zeros(0) if is_sparse(x) else x for x in parts]  # Empty leaves are in no bucket.
    totals, sent = send(routes, dict(zip(names, dense, strict=True)), ways)
    with jax.named_scope("dpjax_sparse"):
        totals = [
            sparse_all_reduce(x, AXIS) if is_sparse(x) else total
            for x, total in zip(parts, totals, strict=True)
        ]
    layers = tuple(sent_by_layer(routes, n, parts[n], names) for n in local.layered)
    return structure.unflatten(totals), layers + sent


def _low_rank(
    grads: list[Any], memory: Memory, routes: Routes, params: PyTree
) -> tuple[list[Any], Memory, tuple[Sent, ...]]:
    """`grads` with the sums of those that PowerSGD sends, which are still this device's."""
    names = list(named_leaves(params, "a factor of grads"))
    record: list[Sent] = []

    def total(factors: Arrays) -> Arrays:
        totals, sent = send(routes, {names[int(k)]: x for k, x in factors.items()})
        record.extend(sent)
        return dict(zip(factors, totals, strict=True))

    with jax.named_scope("dpjax_powersgd"):
        sums, memory = approximate({k: grads[int(k)] for k in memory.errors}, memory, total)
    return [sums.get(str(n), g) for n, g in enumerate(grads)], memory, tuple(record)
