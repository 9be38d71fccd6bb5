"""Tracing a user's function at several row counts, and reading the traces side by side."""

import dataclasses
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from dpjax._core.trees import Path, PyTree, by_path
from dpjax._jaxpr.interpret import equations
from dpjax._loss.types import Context, Output
from dpjax._rows.analysis import RowAnalysis
from dpjax._rows.facts import Fact, Flag, Plan, RowAxis
from dpjax._rows.operations import Unfollowed, gathers_by_hand

Function = Callable[[PyTree, PyTree, Context], Output]
Args = tuple[PyTree, PyTree, Context]
_OVERWRITTEN = "_overwrite_with_gradient"


class Trace(NamedTuple):
    jaxpr: Any
    shapes: Output


def with_rows(change: Callable[[Any], Any], args: Args) -> Args:
    """`args` with `change` applied to everything that has rows."""
    params, data, ctx = args
    ctx = dataclasses.replace(ctx, mask=change(ctx.mask), row_keys=change(ctx.row_keys))
    return params, jax.tree.map(change, data), ctx


def _used(x: jax.Array) -> jax.Array:
    return x + 0 if x.ndim and jnp.issubdtype(x.dtype, jnp.integer) else x


def _bare(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)


def overwritten(params: PyTree) -> list[Path]:
    """The leaves that Flax replaces by their gradients: the scales of its FP8 layers."""
    return [
        jax.tree_util.keystr(keys)
        for keys, _ in jax.tree.leaves_with_path(params)
        if any(getattr(key, "key", None) == _OVERWRITTEN for key in keys)
    ]


def _facts(args: Args, trained: Collection[Path]) -> list[Fact]:
    params, data, ctx = args
    special, rows = overwritten(params), Fact(RowAxis(0))
    flags = [
        Flag.PARAMS | Flag.DIRECT | (Flag.OVERWRITE if path in special else Flag.GRAD)
        if path in trained
        else Flag.PARAMS
        for path in by_path(params)
    ]
    context = dataclasses.replace(
        jax.tree.map(lambda _: Fact(), ctx),
        key=Fact(flags=Flag.KEY | Flag.INLINE),
        mask=rows._replace(flags=Flag.MASK),
        row_keys=rows,
    )
    others = jax.tree.leaves(context, lambda x: isinstance(x, Fact))
    return [Fact(flags=flag) for flag in flags] + [rows] * len(jax.tree.leaves(data)) + others


def _explained(error: Exception) -> Exception:
    """For a model that was written for `pmap` or for a sharded `jit`."""
    if isinstance(error, NameError) and "unbound axis name" in str(error):
        error.add_note(
            "In a step the devices' axis is ctx.axis. Use that name, or leave the model's "
            "axis_name unset and pass global_batch=True."
        )
    frames = traceback.walk_tb(error.__traceback__)
    if any(frame.f_code.co_name == "with_sharding_constraint" for frame, _ in frames):
        error.add_note(
            "A step runs the loss on each device's own rows, so there is nothing to constrain. "
            "Remove the constraint. To shard the parameters, pass shard_params=True."
        )
    return error


class Traces:
    """A function's traces by their number of rows. Each is made once, when it is first needed."""

    def __init__(self, fn: Function, args: Args) -> None:
        def using_positions(*args: Any) -> Output:
            # A position that is returned counts as used, like one that is computed with.
            out = fn(*args)
            used = jax.tree.map(_used, out._replace(model_state=None))
            return used._replace(model_state=out.model_state)

        self._fn, self._args = using_positions, args
        self._made: dict[int, Trace] = {}
        self.errors: dict[int, Exception] = {}

    def __getitem__(self, rows: int) -> Trace:
        trace = self.get(rows)
        if trace is None:
            raise self.errors[rows]
        return trace

    def get(self, rows: int) -> Trace | None:
        """None if the function fails on that many rows, as one with a fixed batch size does."""
        if rows not in self._made and rows not in self.errors:
            try:
                self._made[rows] = self._trace(self._fn, rows)
            except Exception as error:
                self.errors[rows] = _explained(error)
        return self._made.get(rows)

    def _trace(self, fn: Function, rows: int) -> Trace:
        def resized(x: Any) -> Any:
            return jax.typeof(x).update(shape=(rows, *x.shape[1:]))

        args = with_rows(resized, self._args)
        try:
            return Trace(*jax.make_jaxpr(fn, return_shape=True)(*args))
        except ValueError:
            # Under a mesh, arguments and constants differ in their sharding, and code that compares
            # their types refuses them, as Equinox's `State.set` does. One device has no mesh.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return Trace(*jax.make_jaxpr(fn, return_shape=True)(*jax.tree.map(_bare, args)))

    def analyse(
        self, sizes: Sequence[int], sure: int, shared_key: bool, trained: Collection[Path]
    ) -> tuple[RowAnalysis, Plan]:
        """The plan for `sizes[0]` rows. The function must work on `sure` rows."""
        structure = jax.tree.structure(self[sure].shapes)
        by_hand = gathers_by_hand(equations(self[sure].jaxpr))
        facts, traces = _facts(self._args, trained), [self.get(rows) for rows in sizes]
        traces = [t if t and jax.tree.structure(t.shapes) == structure else None for t in traces]
        if all(traces):
            analysis = RowAnalysis(sizes, shared_key, by_hand)
            try:
                return analysis, analysis.plan([trace.jaxpr for trace in traces], facts)  # type: ignore[union-attr]
            except Unfollowed:
                pass
        # As one call, the whole function is a single operation that needs all rows.
        calls = [
            self._as_call(trace or self._stand_in(sure, rows), rows)
            for trace, rows in zip(traces, sizes, strict=True)
        ]
        analysis = RowAnalysis(sizes, shared_key, by_hand)
        return analysis, analysis.plan(calls, facts)

    def _as_call(self, trace: Trace, rows: int) -> Any:
        call = jax.jit(core.jaxpr_as_fun(trace.jaxpr))
        return self._trace(lambda *args: call(*jax.tree.leaves(args)), rows).jaxpr

    def _stand_in(self, sure: int, rows: int) -> Trace:
        """For a trace that failed: results of the shapes that it would have had. It never runs."""
        shapes = self[sure].shapes

        def zeros(x: Any) -> jax.Array:
            return jnp.zeros((rows, *x.shape[1:]) if x.shape[:1] == (sure,) else x.shape, x.dtype)

        def fn(params: PyTree, data: PyTree, ctx: Context) -> Output:
            results = jax.tree.map(zeros, shapes._replace(model_state=None))
            state = None if shapes.model_state is None else ctx.model_state
            return results._replace(model_state=state)

        return self._trace(fn, rows)
