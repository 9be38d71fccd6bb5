"""The two programs of an evaluation whose batches cannot be added up: a head and a tail.

`_partition/rows/cut.py` says what each holds. The function is traced without a mesh, as for one
device, so that its head can run under `shard_map` and its tail under plain `jit`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from dpjax._core.errors import CannotSplit
from dpjax._core.per_row import PER_ROW, Rows, take_out
from dpjax._core.topology import AXIS
from dpjax._core.trees import PyTree
from dpjax._data.batch import Batch
from dpjax._execute.inference import SCORING, context_of, means_and_others, reading
from dpjax._execute.spmd_function import Call, Report, SpmdFunction
from dpjax._execute.summaries import OVERFLOW, Devices, totals_of
from dpjax._fallback import whole_batch
from dpjax._jaxpr import overflow
from dpjax._jaxpr.atoms import nbytes, shape_of
from dpjax._jaxpr.interpret import constants, without_sharding
from dpjax._jaxpr.primitives import equations
from dpjax._loss.decide import Setting
from dpjax._loss.traces import Args, Trace, argument_facts, with_rows
from dpjax._loss.types import Context
from dpjax._partition.rows.cut import Cut, cut
from dpjax._partition.rows.parts import parts_of
from dpjax._partition.rows.side_by_side import same_value
from dpjax._runtime.compat import tracing_a_loss
from dpjax._runtime.mesh import by_rows, using


def head_and_tail_for(
    fn: Callable[..., Any], devices: Devices, given: PyTree, batch: Batch, extra: PyTree, count: int
) -> "HeadAndTail":
    """The head and tail of `fn` for batches of this one's shapes, in a dataset of `count` rows."""
    with using(devices.mesh):
        args = jax.eval_shape(_arguments, given, np.uint32(0), batch, extra, batch.mask)
    # JAX takes shortcuts on an axis of length one, so a device's single row runs as two.
    rows = max(len(batch.mask) // devices.mesh.size, 2)
    return _head_and_tail(fn, devices, _Shapes.of(args, rows), count)


class HeadAndTail:
    """A function's compiled head and tail.

    Both take the model's state. The head takes batches, and the tail what all of them gave.
    """

    def __init__(self, devices: Devices, cut: Cut, args: Args, count: int, results: Any) -> None:
        self._devices, self._cut, self._count, self._results = devices, cut, count, results
        self._rows = len(args[2].mask)
        self.ops = [site.op for site in cut.sites]
        self._totals = [v.aval for v in cut.reductions]
        self.head = SpmdFunction(
            self._head,
            _no_fallback,
            devices.mesh,
            options={"global_batch": False},  # One program serves any number of real rows.
            specs=lambda state: ((devices.specs(state[0]), P(), P()), P(AXIS)),
            xla_options=devices.xla_options,
        )
        self._tail = SpmdFunction(
            _not_split,
            self._under_plain_jit,
            devices.mesh,
            options={"global_batch": True},
            specs=lambda state: ((devices.specs(state[0]), P()), P()),
        )
        leaves = _without_rows(args[0], args[2])
        with _without_mesh():
            kept = cut.kept_types(count)
            self._jaxpr = jax.make_jaxpr(cut.run_tail)(leaves, kept, self._totals)
        self.bytes_per_row = sum(x.size * x.dtype.itemsize for x in kept) // count
        made = (v for eqn in equations(self._jaxpr) for v in eqn.outvars)
        growing = (v for v in made if any(length % count == 0 for length in shape_of(v)))
        self.largest = max((nbytes([v]) for v in growing), default=0)
        """The bytes of the largest array with rows that the tail computes."""

    def has_head_of(self, other: "HeadAndTail") -> bool:
        """Whether two cuts of one trace, for datasets of two lengths, are in the same place."""
        return self._cut.place == other._cut.place

    def has_tail_of(self, other: "HeadAndTail") -> bool:
        if self.ops != other.ops:
            return False
        pairs = zip(constants(self._jaxpr), constants(other._jaxpr), strict=False)
        return str(self._jaxpr) == str(other._jaxpr) and all(same_value(*pair) for pair in pairs)

    def finish(
        self, given: PyTree, extra: PyTree, kept: list[np.ndarray], terms: list[Any]
    ) -> tuple[PyTree, PyTree, Rows]:
        """The `Mean`s, the other results and the `PerRow` values."""
        mesh = self._devices.mesh

        def placed(x: np.ndarray) -> jax.Array:
            x = np.concatenate([x, np.zeros((-len(x) % mesh.size, *x.shape[1:]), x.dtype)])
            return jax.make_array_from_callback(x.shape, by_rows(mesh), x.__getitem__)

        totals = totals_of(terms, self._totals)
        batch = Batch(*jax.tree.map(placed, (kept, np.ones(self._count, bool))))
        results, overflows = jax.device_get(self._tail((given, totals), batch, extra)[0])
        if overflows:
            raise ValueError(OVERFLOW)
        return results

    def _head(self, call: Call) -> tuple[PyTree, Report]:
        (given, _, start), batch, rows = call.state, call.batch, len(call.batch.mask)
        if rows < self._rows:
            data = jax.tree.map(lambda x: jnp.concatenate([x, x]), batch.data)
            batch = Batch(data, jnp.pad(batch.mask, (0, rows)))
        part = jax.tree.map(lambda x: x[0], parts_of(batch.mask[None]))
        params, *rest = _arguments(given, start, batch, call.extra, part.places)
        kept, terms = self._devices.gatherer.call(
            lambda params: self._cut.run_head(jax.tree.leaves((params, rest)), part), params
        )
        return (jax.tree.map(lambda x: x[None], terms), [x[:rows] for x in kept]), Report()

    def _under_plain_jit(self, call: Call, _: CannotSplit) -> tuple[PyTree, Report]:
        (given, totals), count = call.state, self._count
        kept = [jax.lax.with_sharding_constraint(x[:count], P(AXIS)) for x in call.batch.data]
        nothing = Batch(None, jnp.ones(1, bool))
        params, _, ctx = _arguments(given, np.uint32(0), nothing, call.extra, nothing.mask)
        tail = functools.partial(self._cut.run_tail, _without_rows(params, ctx), kept)
        leaves, overflows = overflow.checked(tail, totals, count)
        results = self._results.unflatten(map(jnp.asarray, leaves))
        return (results, overflows), Report(is_split=False)


def _not_split(call: Call) -> NoReturn:
    raise CannotSplit("it needs all rows at once", "")


def _no_fallback(call: Call, why: CannotSplit) -> NoReturn:
    raise why


def _arguments(given: PyTree, start: Any, batch: Batch, extra: PyTree, places: Any) -> Args:
    """The function's arguments for one batch.

    All batches have the first one's `ctx.key`, since together they are one batch.
    """
    ctx, keys_at = context_of((given, np.uint32(0), start), extra)
    shared, stored = take_out(ctx.model_state, "model_state")
    # A function that reads what rows carry is never cut.
    unread = {name: jnp.zeros((len(places), *x.shape[1:]), x.dtype) for name, x in stored.items()}
    ctx = dataclasses.replace(ctx, model_state=shared, mask=batch.mask, row_keys=keys_at(places))
    return given["params"], (batch.data, unread), ctx


def _without_rows(params: PyTree, ctx: Context) -> list[Any]:
    return jax.tree.leaves((params, dataclasses.replace(ctx, mask=None, row_keys=None)))


class _Shapes(NamedTuple):
    """A function's arguments for some number of rows, as the key of a cache."""

    leaves: tuple[jax.ShapeDtypeStruct, ...]
    structure: Any

    @classmethod
    def of(cls, args: Args, rows: int) -> "_Shapes":
        args = with_rows(
            lambda x: x.update(shape=(rows, *x.shape[1:])), jax.tree.map(without_sharding, args)
        )
        return cls(tuple(jax.tree.leaves(args)), jax.tree.structure(args))

    @property
    def args(self) -> Args:
        return self.structure.unflatten(self.leaves)


@contextlib.contextmanager
def _without_mesh() -> Iterator[None]:
    with jax.set_mesh(None), tracing_a_loss(AXIS):
        yield


@functools.lru_cache(maxsize=16)
def _traced(fn: Callable[..., Any], shapes: _Shapes, devices: int) -> Trace:
    """Traces `fn` with its per-row results summed, so that they need not be kept to be averaged."""
    read = reading(SCORING, fn, True)

    def summed(*args: Any) -> PyTree:
        out = read(*args)
        per_row = whole_batch.has_rows(read, shapes.args, out)
        return *means_and_others(out, per_row, len(args[2].mask)), out.metrics.get(PER_ROW, {})

    with _without_mesh():  # Where the axis is bound, sharding constraints are left out.
        trace = jax.make_jaxpr(summed, return_shape=True, axis_env=[(AXIS, devices)])
        return Trace(*trace(*shapes.args))


@functools.lru_cache(maxsize=64)
def _head_and_tail(
    fn: Callable[..., Any], devices: Devices, shapes: _Shapes, count: int
) -> HeadAndTail:
    args = shapes.args
    rows, facts = len(args[2].mask), argument_facts(args, Setting(True, 1, count))

    def traced(size: int) -> Trace:
        return _traced(fn, _Shapes.of(args, size), devices.mesh.size)

    def cut_at(*sizes: int) -> Cut:
        return cut([traced(n).jaxpr for n in sizes], sizes, facts)

    results = jax.tree.structure(traced(count).shapes)
    found = None
    if count > 1:
        # If it fails on a part of the rows, or cannot be analysed, all of it is the tail.
        with contextlib.suppress(Exception):
            found = cut_at(rows, count) if rows != count else cut_at(rows, 2 * rows + 1, count)
    return HeadAndTail(devices, found or cut_at(count), args, count, results)
