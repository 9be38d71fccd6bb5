"""The programs of `evaluate` and `predict`: a function on one batch, with no gradient."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from dpjax._core.errors import CannotSplit, Refusal
from dpjax._core.per_row import PER_ROW, carried_rows, put_back, take_out, with_rows_apart
from dpjax._core.topology import AXIS
from dpjax._core.trees import PyTree, map_named, named_leaves
from dpjax._data.batch import Batch
from dpjax._execute import summaries
from dpjax._execute.spmd_function import Call, Report, Specs, SpmdFunction
from dpjax._execute.summaries import RESULT, Devices, Summary
from dpjax._fallback import policy, whole_batch
from dpjax._fallback.whole_batch import RealRows
from dpjax._jaxpr.control_flow import Dependence
from dpjax._jaxpr.taint import label
from dpjax._loss.decide import Setting
from dpjax._loss.means import check_rows
from dpjax._loss.micro_batches import last_of, micro_batches, prepared_for, row_keys
from dpjax._loss.rewrite import rewrite
from dpjax._loss.row_values import read_carried
from dpjax._loss.sums import Results, TracedLoss, trace_loss
from dpjax._loss.traces import Args, Function
from dpjax._loss.types import Context, Output, as_output, call, checked_metrics, checked_output
from dpjax._partition.shards.gatherer import Gatherer
from dpjax._runtime.mesh import memory_of

# The share of a GPU that weights may take, whole, during a scan. The rest is for state and caches.
_HELD_SHARE = 0.5
Kept = tuple[tuple[PyTree, PyTree], Summary | None]
"""The sums and the rows that the devices hand to the host, and what that needs to read them."""


def _scores(result: Any, global_batch: bool) -> Output:
    given = as_output(result)
    if not isinstance(given.loss, Mapping):
        out = checked_output(given)
        metrics = with_rows_apart(out.metrics, RESULT)
        if global_batch and out.weight is not None and not out.weight.ndim:
            return Output(None, None, {"loss": (out.loss, out.weight), **metrics})
        return out._replace(metrics=metrics, model_state=None)
    if not (given.weight is given.metrics is None):
        raise TypeError("an Output's loss is a dict. Return the dict, with (values, weight) pairs.")
    metrics = checked_metrics(given.loss, RESULT)
    for name, x in named_leaves(metrics, RESULT, lambda x: isinstance(x, tuple)).items():
        if not global_batch and not isinstance(x, tuple) and not x.ndim:
            raise ValueError(
                f"{name} is a scalar, of one device's rows. Return one value for each row, and "
                "evaluate takes their mean, or leave out global_batch=False."
            )
    return Output(None, None, with_rows_apart(metrics, RESULT))


def _sums(loss: TracedLoss, results: Results, devices: Devices, ctx: Context) -> Kept:
    means = summaries.named(results, loss.fn.results.loss is not None)
    means = summaries.by_entries(means, loss)
    terms = [results.terms[n] for n in sorted(results.terms)]
    sums = jax.tree.map(lambda x: x[None], (means, terms, ctx.mask.sum()))
    per_row = {name: x[: len(ctx.mask)] for name, x in results.raw.metrics.get(PER_ROW, {}).items()}
    return (sums, per_row), summaries.of_split(loss, means, devices, ctx)


def means_and_others(out: Output, per_row: Output, count: int) -> tuple[PyTree, PyTree]:
    """Splits the results as `whole_batch.means_and_others` does, with the loss among them."""
    means, others = whole_batch.means_and_others(out, per_row, count)
    if out.loss is None:
        return means, others
    mean = whole_batch.loss_sum(out) if per_row.loss else None
    return {"loss": mean, **means}, {"loss": None if mean else out.loss, **others}


def _whole_sums(out: Output, per_row: Output, real: RealRows) -> Kept:
    means, others = means_and_others(out, per_row, real.count)

    def on_first_device(x: jax.Array) -> jax.Array:
        """`x` as the first device's term and zeros as the others', since the host adds them up."""
        stack = jnp.zeros((jax.sharding.get_abstract_mesh().size, *x.shape), x.dtype)
        return stack.at[0].set(jnp.where(real.mask.any(), x, stack[0]))

    sums = jax.tree.map(on_first_device, (means, jax.tree.leaves(others), real.mask.sum()))
    listed = jax.tree.map(real.padded, out.metrics.get(PER_ROW, {}))
    return (sums, listed), summaries.of_whole(means, others)


def _predictions(result: Any, _: bool) -> Output:
    result = result.loss if isinstance(result, Output) else result
    return Output(None, None, put_back(*take_out(jax.tree.map(jnp.asarray, result), RESULT), True))


def _refuse_scalar(name: str, x: jax.Array) -> None:
    if not x.ndim:
        raise Refusal(f"{name} is a scalar. Return one value for each row, or use evaluate.")


def _rows(loss: TracedLoss, results: Results, _: Devices, ctx: Context) -> Kept:
    def checked(name: str, x: jax.Array, result: Any) -> jax.Array:
        _refuse_scalar(name, x)
        check_rows(name, x, result, loss.fn.rows)
        return x[: len(ctx.mask)]

    return (None, map_named(checked, results.raw.metrics, RESULT, loss.fn.results.metrics)), None


def _whole_rows(out: Output, per_row: Output, real: RealRows) -> Kept:
    def checked(name: str, x: jax.Array, has_rows: bool) -> jax.Array:
        x = x[None] if has_rows and not x.ndim else x  # `squeeze` has taken a single row's axis.
        _refuse_scalar(name, x)
        whole_batch.check_one_for_each_row({name: x}, has_rows, real.count)
        return real.padded(x)

    return (None, map_named(checked, out.metrics, RESULT, per_row.metrics)), None


class Task(NamedTuple):
    read: Callable[[Any, bool], Output]
    """Makes an `Output` from what the user's function returned, and `global_batch`."""
    root: str | None
    keep: Callable[[TracedLoss, Results, Devices, Context], Kept]
    keep_whole: Callable[[Output, Output, RealRows], Kept]
    """Takes the place of `keep` under plain `jit`."""


SCORING = Task(_scores, RESULT, _sums, _whole_sums)
PREDICTING = Task(_predictions, None, _rows, _whole_rows)


def context_of(given: PyTree, extra: PyTree) -> tuple[Context, Callable[[jax.Array], jax.Array]]:
    """A `Context` without rows yet, and a function from rows' places in this batch to keys."""
    state, number, start = given
    if (key := state["passed_key"]) is None:
        key = jax.random.key(0) if state["key"] is None else jax.random.wrap_key_data(state["key"])
        key = jax.random.fold_in(key, np.uint32(2**32 - 1))  # No step has this number.
        key = jax.random.fold_in(key, state["step"])
        own = jax.random.fold_in(key, number)
    else:
        # The first batch's function may fold small numbers into the key, and the rows' keys come
        # from the largest. Later batches must repeat neither.
        later = jax.random.fold_in(jax.random.fold_in(key, np.uint32(2**32 - 2)), number)
        own = jnp.where(number == 0, key, later)
    ctx = Context(own, state["model_state"], None, step=state["step"], extra=extra)
    return ctx, lambda places: row_keys(key, start + places.astype(np.uint32))


def reading(task: Task, fn: Callable[..., Any], global_batch: bool) -> Function:
    """`fn` as a function of the parameters, the data with what its rows carry, and the context."""

    def read(params: PyTree, rows: PyTree, ctx: Context) -> Output:
        ctx = dataclasses.replace(ctx, model_state=put_back(ctx.model_state, rows[1]))
        return task.read(call(fn, params, rows[0], ctx), global_batch)

    return read


def gatherer_for(mesh: Mesh, dims: tuple[int | None, ...], shards: int) -> Gatherer:
    """The `Gatherer` of parameters that are cut into `shards` along `dims`."""
    if shards == 1:
        return Gatherer()
    return Gatherer(dims, shards, room=_HELD_SHARE * (memory_of(mesh) or math.inf))


@functools.lru_cache(maxsize=64)
def compiled(
    task: Task, fn: Callable[..., Any], mesh: Mesh, gatherer: Gatherer, global_batch: bool
) -> SpmdFunction:
    """The compiled `task` for `fn`.

    Its state is the model's, the batch's number and the number of rows before that batch.
    """
    devices, read = Devices(mesh, gatherer), reading(task, fn, global_batch)

    @policy.rewriting(global_batch)
    def on_each_device(given: Call) -> tuple[PyTree, Report]:
        (ctx, keys_at), params, mask = (
            context_of(given.state, given.extra),
            given.state[0]["params"],
            given.batch.mask,
        )
        carried, (shared, stored) = (
            carried_rows(ctx.model_state),
            take_out(ctx.model_state, "model_state"),
        )
        key = ctx.key if global_batch else jax.random.fold_in(ctx.key, lax.axis_index(AXIS))
        ctx = dataclasses.replace(ctx, key=key, model_state=shared)
        batch = Batch((given.batch.data, read_carried(stored, mask, carried)), mask)
        micro = micro_batches(batch, key, 1, shared_key=True)
        micro = micro._replace(row_keys=keys_at(micro.part.places))
        setting = Setting(global_batch, mesh.size, given.real_rows or mesh.size * len(mask))
        whole = gatherer.whole(params)
        rewritten = rewrite(read, last_of(micro).args(whole, ctx), setting)
        own = last_of(prepared_for(rewritten, micro))
        args = own.args(whole, ctx)
        loss = trace_loss(rewritten, args, own.part, task.root)

        def run(params: PyTree) -> list[Any]:
            return core.jaxpr_as_fun(loss.jaxpr)(*jax.tree.leaves((params, args[1:], own.part)))

        results = loss.unflatten(gatherer.call(run, params))
        kept, summary = task.keep(loss, results, devices, args[2])
        carried = carried if carried and _reads_carried(loss.jaxpr, args, own.part) else None
        holds_for = None if rewritten.decision.gathers else rewritten.holds_for
        return kept, Report(loss.hazards, rewritten.decision.warnings, holds_for, summary, carried)

    def under_plain_jit(given: Call, why: CannotSplit) -> tuple[PyTree, Report]:
        (ctx, keys_at), batch = context_of(given.state, given.extra), given.batch
        real = RealRows(batch.mask, given.real_rows or len(batch.mask))
        keys = keys_at(jnp.arange(real.count))
        args = whole_batch.arguments(given.state[0]["params"], batch, ctx, real, keys)
        with policy.as_on_one_device(why):
            jaxpr, shapes = jax.make_jaxpr(read, return_shape=True)(*args)
        out = jax.tree.structure(shapes).unflatten(
            map(jnp.asarray, core.jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args)))
        )
        kept, summary = task.keep_whole(out, whole_batch.has_rows(read, args, out), real)
        carried = carried_rows(ctx.model_state) if _reads_carried(jaxpr, args) else None
        warnings = policy.notice(why, real.count, len(batch.mask), mesh.size, [])
        return kept, Report((), warnings, None, summary, carried, is_split=False)

    def specs(given: PyTree) -> Specs:
        return (devices.specs(given[0]), P(), P()), P(AXIS)

    return SpmdFunction(
        on_each_device,
        under_plain_jit,
        mesh,
        options={"global_batch": global_batch},
        specs=specs,
        xla_options=devices.xla_options,
    )


def _reads_carried(jaxpr: Any, args: Args, *more: PyTree) -> bool:
    """Whether any result depends on the model state's `PerRow` values.

    A function that ignores them takes batches of any size.
    """
    params, (data, carried), ctx = args
    labels = label((params, data), 0), label(carried, 1), label((ctx, more), 0)
    return any(Dependence().run(jaxpr, jax.tree.leaves(labels)))
