"""Tracing a user's function at several row counts, and reading the traces side by side."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpjax._core.errors import NeedsNoMesh
from dpjax._core.placement import Split
from dpjax._core.topology import AXIS
from dpjax._core.trees import Path, PyTree, by_path
from dpjax._jaxpr import primitives
from dpjax._jaxpr.atoms import shape_of
from dpjax._jaxpr.interpret import no_mesh, without_sharding
from dpjax._jaxpr.primitives import equations
from dpjax._loss.decide import Setting
from dpjax._loss.types import Context, Output
from dpjax._partition.rows.analysis import RowAnalysis
from dpjax._partition.rows.facts import Fact, Flag, RowPlan
from dpjax._partition.rows.normal_form import (
    EinsumOrders,
    in_normal_form,
    sums_over_rows,
    traced_alike,
)
from dpjax._partition.rows.operations import moves_rows_itself
from dpjax._partition.rows.side_by_side import Unfollowed, agrees_on_one_row, literals_that_differ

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


def overwritten(params: PyTree) -> list[Path]:
    """The leaves that Flax replaces by their gradients: the scales of its FP8 layers."""
    return [
        jax.tree_util.keystr(keys)
        for keys, _ in jax.tree.leaves_with_path(params)
        if any(getattr(key, "key", None) == _OVERWRITTEN for key in keys)
    ]


def argument_facts(args: Args, setting: Setting) -> list[Fact]:
    params, data, ctx = args
    special, rows = overwritten(params), Fact(Split(0))
    flags = [
        Flag.DIRECT | (Flag.OVERWRITE if path in special else Flag.GRAD)
        if setting.differentiated and path not in setting.frozen
        else Flag.NONE
        for path in by_path(params)
    ]
    context = dataclasses.replace(
        jax.tree.map(lambda _: Fact(), ctx),
        # Each batch of an evaluation has its own key, so none is left when the totals are known.
        key=Fact(flags=Flag.NONE if setting.differentiated else Flag.NEEDS_PER_ROW_VALUES),
        mask=rows._replace(flags=Flag.MASK),
        row_keys=rows,
    )
    others = jax.tree.leaves(context, lambda x: isinstance(x, Fact))
    return [Fact(flags=flag) for flag in flags] + [rows] * len(jax.tree.leaves(data)) + others


class Traces:
    """A function's traces by their number of rows. Each is made once, when it is first needed."""

    def __init__(self, fn: Function, args: Args) -> None:
        def using_positions(*args: Any) -> Output:
            # A position that is returned counts as used, like one that is computed with.
            out = fn(*args)
            used = jax.tree.map(_used, out._replace(model_state=None))
            return used._replace(model_state=out.model_state)

        self._fn, self._args = using_positions, jax.tree.map(jax.typeof, args)
        self._made: dict[int, Trace] = {}
        self._summed_counts: dict[tuple[int, int], set[int]] = {}
        self._einsum_orders: EinsumOrders = {}
        self._sums_over_rows: frozenset[int] = frozenset()
        self._has_mesh = not jax.sharding.get_abstract_mesh().empty
        self.errors: dict[int, Exception] = {}

    def __getitem__(self, rows: int) -> Trace:
        trace = self.get(rows)
        if trace is None:
            raise self.errors[rows]
        return trace

    def get(self, rows: int) -> Trace | None:
        """The trace at `rows` rows, or None if the function fails on that many.

        One with a fixed batch size does.
        """
        if rows not in self._made and rows not in self.errors:
            try:
                self._made[rows] = self._trace(rows)
            except Exception as error:
                self.errors[rows] = error
        return self._made.get(rows)

    def forget(self, rows: int) -> None:
        """Drops the trace at `rows` rows.

        A run may meet thousands of row counts, and must not keep a trace for each.
        """
        self._made.pop(rows, None)
        self.errors.pop(rows, None)

    def _trace(self, rows: int, **options: Any) -> Trace:
        args = with_rows(lambda x: x.update(shape=(rows, *x.shape[1:])), self._args)
        if self._has_mesh:
            # Code that compares the types of its values may fail only because of the mesh.
            with contextlib.suppress(ValueError):
                return self._normal_trace(args, **options)
        with no_mesh():
            return self._normal_trace(jax.tree.map(without_sharding, args), **options)

    def _normal_trace(self, args: Args, **options: Any) -> Trace:
        fn = functools.partial(self._fn)  # A new object, or JAX would keep every trace.
        with traced_alike(self._einsum_orders):
            jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True, **options)(*args)
        return Trace(in_normal_form(jaxpr, self._sums_over_rows), shapes)

    def find_sums_over_rows(self, sizes: Sequence[int]) -> None:
        """Rewrites the loops that sum over rows, which only a comparison of traces can find."""
        if self._sums_over_rows or not (found := sums_over_rows([self[n].jaxpr for n in sizes])):
            return
        self._sums_over_rows = found
        for rows, trace in self._made.items():
            self._made[rows] = trace._replace(jaxpr=in_normal_form(trace.jaxpr, found))

    def check_mesh(self, rows: int) -> None:
        """Raises `NeedsNoMesh` if differentiating the trace would fail because of the mesh."""
        trace = self.get(rows)
        eqns = trace.jaxpr.eqns if trace and self._has_mesh else []
        if any(any(primitives.foreign_primitives(eqn)) for eqn in eqns):
            raise NeedsNoMesh

    def has_fixed_axis(self, length: int, rows: int) -> bool:
        """Whether some value of the trace at `rows` rows has an axis of `length` entries."""
        trace = self.get(rows) if rows != length else None
        eqns = primitives.equations(trace.jaxpr) if trace else ()
        return any(length in shape_of(v) for eqn in eqns for v in eqn.outvars)

    def has_collectives(self, rows: int) -> bool:
        trace = self.get(rows)
        return trace is not None and any(map(primitives.is_collective, equations(trace.jaxpr)))

    def moves_rows_itself(self, rows: int) -> bool:
        return moves_rows_itself(equations(self[rows].jaxpr))

    def summed_counts(self, rows: int, other: int) -> set[int]:
        """The ids of the literals that follow both the number of rows and the number of devices.

        JAX folds `psum(len(x))` into a literal, which only a trace for other devices gives away.
        """
        if (rows, other) not in self._summed_counts:
            found = literals_that_differ(self[rows].jaxpr, self[other].jaxpr)
            if found and not self.moves_rows_itself(rows):
                doubled = self._trace(rows, axis_env=[(AXIS, 2 * jax.lax.axis_size(AXIS))])
                found &= literals_that_differ(self[rows].jaxpr, doubled.jaxpr)
                self._summed_counts[rows, other] = found
        return self._summed_counts.get((rows, other), set())

    def _alike(self, sizes: Sequence[int]) -> bool:
        """Whether the function works at all `sizes`, and returns the same tree."""
        traces = [self.get(rows) for rows in sizes]
        return all(traces) and len({jax.tree.structure(t.shapes) for t in traces if t}) == 1

    def analyse(self, sizes: Sequence[int], setting: Setting) -> tuple[RowAnalysis, RowPlan]:
        """The plan for `sizes[0]` rows. Raises `Unfollowed` if the traces do different things."""
        if not self._alike(sizes):
            raise Unfollowed
        analysis = RowAnalysis(
            sizes,
            self.moves_rows_itself(sizes[0]),
            setting.accumulate > 1,
            self.summed_counts(*sizes[:2]),
        )
        jaxprs = [self[rows].jaxpr for rows in sizes]
        return analysis, analysis.plan(jaxprs, argument_facts(self._args, setting))

    def agree_on_one_row(self, sizes: Sequence[int]) -> bool:
        """Whether the function does to a single row what it does at the first two `sizes`."""
        sizes = sizes[:2]
        if not self._alike([*sizes, 1]):
            return False
        return agrees_on_one_row([self[rows].jaxpr for rows in (*sizes, 1)], sizes)
