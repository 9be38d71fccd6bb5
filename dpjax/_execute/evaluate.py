"""Running a function over every row of a dataset exactly once."""

import dataclasses
import functools
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from dpjax import host
from dpjax._core.checks import check_global_batch, narrow
from dpjax._core.per_row import (
    PER_ROW,
    carried_rows,
    put_back,
    take_out,
    with_rows_apart,
    without_rows,
)
from dpjax._core.placement import Sharded
from dpjax._core.state import TrainState
from dpjax._core.topology import AXIS
from dpjax._core.trees import PyTree, map_named, named_leaves
from dpjax._data.batch import Batch, local_blocks
from dpjax._data.positions import Stream
from dpjax._execute.per_device import per_device
from dpjax._execute.replicate import keeping_shards, mesh_of, on_mesh, placed_extra, refuse_donated
from dpjax._execute.row_results import RowResults
from dpjax._execute.spmd_function import Report, Specs, SpmdFunction
from dpjax._execute.xla_options import compiler_options
from dpjax._jaxpr.propagate import Dependence
from dpjax._jaxpr.taint import label
from dpjax._loss.global_batch import How, Setting
from dpjax._loss.means import Mean, check_rows, either, is_mean
from dpjax._loss.micro_batches import last_of, micro_batches, prepare, row_keys
from dpjax._loss.row_values import read_carried
from dpjax._loss.trace import Results, TracedLoss, trace_loss
from dpjax._loss.traces import Args
from dpjax._loss.types import Context, Output, call, checked_metrics, checked_output
from dpjax._rows.parts import Part
from dpjax._runtime.mesh import topology_of, using
from dpjax._sharded.interpret import Gatherer

# How many batches the devices may be ahead of the host, which reads only results that old.
_SUMS_AHEAD = 256
_ROWS_AHEAD = 2
_RESULT = "the result"


def evaluate(
    fn: Callable[..., Any],
    state: PyTree,
    batches: Iterable[PyTree],
    *,
    global_batch: bool | None = None,
    extra: PyTree = None,
) -> dict[str, Any]:
    """What `fn` gives on the whole dataset as one batch, on every process.

    Args:
        fn: `fn(params, batch[, ctx])`, returning a dict. Per-row values and `(values, weight)`
            pairs are averaged. Anything else is written as for one device: a count, a maximum, a
            confusion matrix. A `PerRow` comes back row by row. A loss function works too. Pass the
            same function object each time: as with `jax.jit`, a new one compiles anew.
        state: A `TrainState`, or parameters.
        batches: From `batches` or `shard_batches`.
        global_batch: As for `make_train_step`. With True, rows see the rows of their own batch.
        extra: What `fn` gets as `ctx.extra`.

    Returns:
        Python numbers, and NumPy arrays. A mean whose weights sum to zero is NaN.

    Example:
        >>> data = dpjax.batches(np.array([1, 0, 0, 0, 0]), 4)
        >>> dpjax.evaluate(lambda params, x: {"accuracy": x == 1, "hits": x.sum()}, None, data)
        {'accuracy': 0.2, 'hits': 1}
    """
    run = _Run(_SCORING, fn, state, global_batch, extra)
    totals, summaries, count = None, {}, 0
    listed = RowResults()
    for mask, (sums, per_row), report in run.over(batches):
        if per_row:
            listed.add(per_row, mask)
        summary = summaries[id(report.summary)] = report.summary
        own = jax.tree.map(_over_devices, summary.ops, sums)
        totals = own if totals is None else _combined(summary.ops, totals, own)
        count += 1
    if summary.per_batch and count > 1:
        warnings.warn(
            f"in {summary.per_batch}, rows see other rows, and they see only those of their own "
            "batch. For a statistic of the whole dataset, such as a variance, pass it as one "
            "batch, or build the statistic from sums.",
            stacklevel=2,
        )
    everyone: list[Any] = host.all_gather_object(totals)
    means, terms, rows = functools.reduce(functools.partial(_combined, summary.ops), everyone)
    first, *others = (own.finish(run.given, run.extra, terms, rows) for own in summaries.values())
    named = named_leaves(first, _RESULT)
    for other in others:
        for (name, a), b in zip(named.items(), jax.tree.leaves(other), strict=True):
            if not np.allclose(a, b, rtol=1e-5, atol=0, equal_nan=True):
                raise ValueError(f"{name} depends on the shape of the rows. {_ONE_SHAPE}")
    results = either(jax.tree.map(_divided, means, is_leaf=is_mean), first)
    if per_row:
        results = put_back(without_rows(results), listed.joined(""), bare=True)
    return jax.tree.map(lambda x: np.asarray(x) if np.ndim(x) else np.asarray(x).item(), results)


def predict(
    fn: Callable[..., Any],
    state: PyTree,
    batches: Iterable[PyTree],
    *,
    global_batch: bool | None = None,
    extra: PyTree = None,
) -> PyTree:
    """`fn`'s per-row outputs as NumPy arrays, in data order, each row once, on every process.

    The arguments are those of `evaluate`, but `fn` returns any pytree of per-row arrays. The order
    from `shard_batches` is batch by batch, and by rank within a batch. Further axes that differ
    between batches are padded with zeros to the longest.

    Example:
        >>> dpjax.predict(lambda w, x: w * x, 2.0, dpjax.batches(np.arange(5), 4))
        array([0., 2., 4., 6., 8.], dtype=float32)
    """
    results = RowResults()
    for mask, (_, outputs), _ in _Run(_PREDICTING, fn, state, global_batch, extra).over(batches):
        results.add(outputs, mask)
    return results.joined(_RESULT)


_ONE_SHAPE = "Pad the rows of all batches to one shape, or return per-row values."
_UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def _over_devices(op: str, x: jax.Array) -> np.ndarray:
    own = np.concatenate(list(local_blocks(x).values()))
    # In 64 bits on the host: float32 stops counting at 2**24.
    wide = np.result_type(own, np.int64 if own.dtype.kind in "biu" else np.float64)
    return _UFUNCS[op].reduce(own.astype(wide))


def _combined(ops: PyTree, a: PyTree, b: PyTree) -> PyTree:
    if jax.tree.map(np.shape, a) != jax.tree.map(np.shape, b):
        raise ValueError(f"fn's results or its sums over rows differ in shape. {_ONE_SHAPE}")
    return jax.tree.map(lambda op, a, b: _UFUNCS[op](a, b), ops, a, b)


def _divided(mean: Mean) -> np.ndarray:
    return mean.total / mean.weight if mean.weight else np.full(np.shape(mean.total), np.nan)


class _Devices(NamedTuple):
    mesh: Mesh
    gatherer: Gatherer

    def specs(self, given: dict[str, PyTree]) -> dict[str, PyTree]:
        specs = dict.fromkeys(given, P())
        if not self.gatherer.is_needed:
            return specs
        topology = topology_of(self.mesh, self.gatherer.shards)
        own = (P() if dim is None else Sharded(dim).spec(topology) for dim in self.gatherer.dims)
        return specs | {"params": jax.tree.structure(given["params"]).unflatten(own)}


class _Summary:
    """How the host turns the sums of one program into results."""

    def __init__(self, loss: TracedLoss, means: PyTree, devices: _Devices, ctx: Context) -> None:
        fn, self._mesh, has_loss = loss.fn, devices.mesh, loss.fn.results.loss is not None
        self._numbers = sorted(loss.shapes.terms)
        sites = sorted(fn.reported, key=lambda site: site.number)
        self.ops = jax.tree.map(lambda _: "sum", means), [site.op for site in sites], "sum"
        results = named_leaves(_named(fn.results, has_loss), _RESULT)
        coupled = [name for name, x in results.items() if x.coupled and x.how is not How.ROWS]
        self.per_batch = coupled[0] if coupled and fn.setting.global_batch else None
        self._nothing = jax.tree.map(lambda _: None, means, is_leaf=is_mean)
        self._has_totals = any(x.how is How.TOTAL for x in results.values())
        like = jax.tree.map(lambda _: 0, ctx)

        def finish(given: dict[str, PyTree], extra: PyTree, terms: Any, rows: Any) -> PyTree:
            shared = take_out(given["model_state"], "model_state")[0]
            own = {"model_state": shared, "step": given["step"], "extra": extra}
            totals = dict(zip(self._numbers, terms, strict=True))
            ctx = dataclasses.replace(like, **own)
            rest = functools.partial(fn.finish, ctx=ctx, totals=totals, count=rows)
            return _named(devices.gatherer.call(rest, given["params"]), has_loss)

        def mapped(given: dict[str, PyTree], *rest: Any) -> PyTree:
            specs = devices.specs(given), P(), P(), P()
            return per_device(finish, devices.mesh, specs, P())(given, *rest)

        self._finish = jax.jit(mapped)

    def finish(self, given: PyTree, extra: PyTree, terms: list[np.ndarray], rows: Any) -> PyTree:
        if not self._has_totals:
            return self._nothing
        terms, rows = jax.tree.map(lambda x: narrow("a total", np.asarray(x)), (terms, rows))
        with using(self._mesh):
            return jax.device_get(self._finish(given, extra, terms, rows))


def _named(out: Any, has_loss: bool) -> dict[str, Any]:
    """An `Output`'s loss and metrics, as `evaluate` returns them."""
    return {"loss": out.loss, **out.metrics} if has_loss else out.metrics


def _scores(result: Any, global_batch: bool | None) -> Output:
    values = result.loss if isinstance(result, Output) else result
    if not isinstance(values, Mapping):
        out = checked_output(result)
        return out._replace(metrics=with_rows_apart(out.metrics, _RESULT), model_state=None)
    if isinstance(result, Output) and not (result.weight is result.metrics is None):
        raise TypeError("an Output's loss is a dict. Return the dict, with (values, weight) pairs.")
    metrics = checked_metrics(values, _RESULT)
    for name, x in named_leaves(metrics, _RESULT, lambda x: isinstance(x, tuple)).items():
        if global_batch is False and not isinstance(x, tuple) and not x.ndim:
            raise ValueError(
                f"{name} is a scalar, of one device's rows. Return one value for each row, and "
                "evaluate takes their mean, or leave out global_batch=False."
            )
    return Output(None, None, with_rows_apart(metrics, _RESULT))


def _sums(
    loss: TracedLoss, results: Results, devices: _Devices, ctx: Context
) -> tuple[PyTree, Any]:
    means = _named(results, loss.fn.results.loss is not None)
    terms = [results.terms[n].value for n in sorted(results.terms)]
    sums = jax.tree.map(lambda x: x[None], (means, terms, ctx.mask.sum()))
    per_row = {name: x[: len(ctx.mask)] for name, x in results.raw.metrics.get(PER_ROW, {}).items()}
    return (sums, per_row), _Summary(loss, means, devices, ctx)


def _predictions(result: Any, _: bool | None) -> Output:
    result = result.loss if isinstance(result, Output) else result
    return Output(None, None, put_back(*take_out(jax.tree.map(jnp.asarray, result), _RESULT), True))


def _rows(loss: TracedLoss, results: Results, _: _Devices, ctx: Context) -> tuple[PyTree, Any]:
    def checked(name: str, x: jax.Array, result: Any) -> jax.Array:
        if not x.ndim:
            raise ValueError(f"{name} is a scalar. Return one value for each row, or use evaluate.")
        check_rows(name, x, result, loss.fn.rows)
        return x[: len(ctx.mask)]

    return (None, map_named(checked, results.raw.metrics, _RESULT, loss.fn.results.metrics)), None


class _Task(NamedTuple):
    read: Callable[[Any, bool | None], Output]
    """From what the user's function returned."""
    root: str | None
    keep: Callable[[TracedLoss, Results, _Devices, Context], tuple[PyTree, Any]]
    """The sums and the rows that a device hands to the host, and what that needs to read them."""


_SCORING = _Task(_scores, _RESULT, _sums)
_PREDICTING = _Task(_predictions, None, _rows)


@functools.lru_cache(maxsize=64)
def _function(
    task: _Task, fn: Callable[..., Any], mesh: Mesh, gatherer: Gatherer, global_batch: bool | None
) -> SpmdFunction:
    def read(params: PyTree, rows: PyTree, ctx: Context) -> Output:
        ctx = dataclasses.replace(ctx, model_state=put_back(ctx.model_state, rows[1]))
        return task.read(call(fn, params, rows[0], ctx), global_batch)

    def body(
        given: PyTree, batch: Batch, extra: PyTree, count: int | None, _: PyTree
    ) -> tuple[PyTree, Report]:
        state, number, start = given
        key = jax.random.key(0) if state["key"] is None else jax.random.wrap_key_data(state["key"])
        key = jax.random.fold_in(key, np.uint32(2**32 - 1))  # No step has this number.
        device = 0 if global_batch else lax.axis_index(AXIS)
        shared, stored = take_out(state["model_state"], "model_state")
        carried = carried_rows(state["model_state"])
        batch = Batch((batch.data, read_carried(stored, batch.mask, carried)), batch.mask)
        micro = micro_batches(batch, key, 1, bool(global_batch))
        micro = micro._replace(
            key=jax.random.fold_in(jax.random.fold_in(key, number), device)[None],
            row_keys=row_keys(key, start + micro.part.places.astype(np.uint32)),
        )
        ctx = Context(key, shared, None, step=state["step"], extra=extra)
        rows = mesh.size * len(batch.mask)
        setting = Setting(global_batch, mesh.size, rows, count, per_row=not task.root)
        whole = gatherer.whole(state["params"])
        partial, micro = prepare(read, whole, ctx, micro, setting)
        own = last_of(micro)
        args = own.args(whole, ctx)
        loss = trace_loss(partial, args, own.part, task.root)

        def run(params: PyTree) -> list[Any]:
            return core.jaxpr_as_fun(loss.jaxpr)(*jax.tree.leaves((params, args[1:], own.part)))

        results = loss.unflatten(gatherer.call(run, state["params"]))
        kept, summary = task.keep(loss, results, _Devices(mesh, gatherer), args[2])
        coupled, gathers = any(partial.decision.coupling), partial.decision.gathers
        # A function that ignores what the rows carry takes batches of any size.
        carried = carried if carried and _reads_carried(loss, args, own.part) else None
        return kept, Report(loss.hazards, loss.warnings, coupled, gathers, summary, carried)

    def specs(given: PyTree) -> Specs:
        return (_Devices(mesh, gatherer).specs(given[0]), P(), P()), P(AXIS)

    xla = compiler_options(
        mesh.devices.flat[0].platform, gatherer.shards if gatherer.is_needed else None
    )
    options = {"global_batch": global_batch}
    return SpmdFunction(body, mesh, options=options, specs=specs, xla_options=xla)


def _reads_carried(loss: TracedLoss, args: Args, part: Part) -> bool:
    params, (data, carried), ctx = args
    labels = label((params, data), 0), label(carried, 1), label((ctx, part), 0)
    return any(Dependence().run(loss.jaxpr, jax.tree.leaves(labels)))


class _Run:
    def __init__(
        self, task: _Task, fn: Callable[..., Any], state: PyTree, global_batch: Any, extra: PyTree
    ) -> None:
        refuse_donated(state)
        if not isinstance(state, TrainState):
            state = TrainState(state, None, None, None, None)  # type: ignore[arg-type]
        mesh = mesh_of(state)
        params, dims, shards = keeping_shards(mesh, state.params)
        self.given = {"params": params} | on_mesh(
            mesh, model_state=state.model_state, key=state.key
        )
        self.given["step"] = np.int32(0) if state.step is None else state.step
        self.extra = placed_extra(mesh, extra)
        fn = fn if isinstance(fn, Hashable) else functools.partial(fn)
        gatherer = Gatherer(dims, shards) if shards > 1 else Gatherer()
        self._function = _function(task, fn, mesh, gatherer, check_global_batch(global_batch))

    def over(self, batches: Iterable[PyTree]) -> Iterator[tuple[Any, PyTree, Report]]:
        """Each batch's mask, results and report, once some later ones have been started."""
        if isinstance(batches, Mapping | Batch) or hasattr(batches, "shape"):
            raise TypeError(
                f"batches is a {type(batches).__name__}. Pass dpjax.batches(data, batch_size), "
                "dpjax.shard_batches(loader), or a list of batches."
            )
        batches = batches._for_evaluation() if isinstance(batches, Stream) else batches
        started: deque[tuple[Any, PyTree, Report]] = deque()
        start: Any = np.uint32(0)
        for number, batch in enumerate(batches):
            batch = self._function.place(batch)
            given = self.given, np.uint32(number), start
            started.append((batch.mask, *self._function(given, batch, self.extra)))
            real = batch.mask if batch._real is None else np.array(batch._real)
            start = start + real.sum(dtype=np.uint32)
            _, (_, per_row), _ = started[-1]
            if len(started) > (_ROWS_AHEAD if jax.tree.leaves(per_row) else _SUMS_AHEAD):
                yield started.popleft()
        if not started:
            raise ValueError("batches is empty. A generator can be used only once: make a new one.")
        yield from started
