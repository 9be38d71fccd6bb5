"""Calls, `scan`, `cond` and `while_loop`, for every analysis and every rewriting.

`Analysis.through` carries labels through such an equation, and `rebuild` makes it anew around
rewritten bodies. So an interpreter needs only its rule for a single operation.
"""

import abc
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._core.trees import PyTree
from dpjax._jaxpr.interpret import interpret, traced
from dpjax._jaxpr.primitives import callee
from dpjax._runtime.compat import remat_params, scan_layout

Label = TypeVar("Label")


def bodies(eqn: core.JaxprEqn) -> list[Any]:
    """A call's or a scan's body, a cond's branches, or a while loop's condition and body."""
    if eqn.primitive is lax.scan_p:
        return [eqn.params["jaxpr"]]
    if eqn.primitive is lax.cond_p:
        return list(eqn.params["branches"])
    if eqn.primitive is lax.while_p:
        return [eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]]
    return [] if (inner := callee(eqn)) is None else [inner]


def scan_operands(eqn: core.JaxprEqn, operands: Sequence[Any]) -> tuple[list[Any], ...]:
    """A scan's operands as its constants, its carry, and the arrays that it scans over."""
    return _in_three(operands, *scan_layout(eqn))


def while_operands(eqn: core.JaxprEqn, operands: Sequence[Any]) -> tuple[list[Any], ...]:
    """A while loop's operands as its condition's constants, its body's constants, and its carry."""
    return _in_three(operands, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])


def _in_three(values: Sequence[Any], first: int, second: int) -> tuple[list[Any], ...]:
    return list(values[:first]), list(values[first:][:second]), list(values[first + second :])


def settle(
    join: Callable[[Label, Label], Label], carry: list[Label], body: Callable[..., list[Label]]
) -> list[Label]:
    """The labels of a loop's carry after any number of rounds."""
    while carry != (after := list(map(join, carry, body(carry)))):
        carry = after
    return carry


class Lattice(abc.ABC, Generic[Label]):
    """What control flow does to the labels of an analysis."""

    @abc.abstractmethod
    def join(self, a: Label, b: Label) -> Label:
        """The label of a value that may be either of two."""

    def chosen_by(self, condition: Label, value: Label) -> Label:
        """The label of a value that a branch or the end of a loop decides."""
        return self.join(condition, value)

    def with_axes(self, label: Label, count: int) -> Label:
        """The label of a value to which a scan adds `count` leading axes, which may be -1."""
        return label

    def join_all(self, labels: Iterable[Label]) -> Label:
        return functools.reduce(self.join, labels)

    def through(
        self, eqn: core.JaxprEqn, args: list[Label], run: Callable[[int, list[Label]], list[Label]]
    ) -> list[Label]:
        """The labels of the results. `run(i, labels)` gives those of `bodies(eqn)[i]`."""
        if eqn.primitive is lax.scan_p:
            consts, carry, xs = scan_operands(eqn, args)
            xs, results = [self.with_axes(x, -1) for x in xs], list[Label]()

            def scan_round(carry: list[Label]) -> list[Label]:
                results[:] = run(0, consts + carry + xs)
                return results

            carry = settle(self.join, carry, scan_round)
            return carry + [self.with_axes(y, 1) for y in results[len(carry) :]]
        if eqn.primitive is lax.while_p:
            cond_consts, body_consts, carry = while_operands(eqn, args)

            def while_round(carry: list[Label]) -> list[Label]:
                (goes_on,) = run(0, cond_consts + carry)
                return [self.chosen_by(goes_on, x) for x in run(1, body_consts + carry)]

            return settle(self.join, carry, while_round)
        if eqn.primitive is lax.cond_p:
            branches = [run(i, args[1:]) for i in range(len(bodies(eqn)))]
            return [self.chosen_by(args[0], self.join_all(x)) for x in zip(*branches, strict=True)]
        return run(0, args)


class Analysis(Lattice[Label]):
    """Abstract interpretation: carrying labels from a jaxpr's inputs to its outputs."""

    @abc.abstractmethod
    def constant(self, value: Any) -> Label: ...

    @abc.abstractmethod
    def operation(self, eqn: core.JaxprEqn, args: list[Label]) -> list[Label]:
        """The labels of the results of an equation that has no bodies."""

    def run(self, jaxpr: Any, args: Sequence[Label]) -> list[Label]:
        return interpret(jaxpr, args, self.equation, self.constant)

    def equation(self, eqn: core.JaxprEqn, args: list[Label]) -> list[Label]:
        if inner := bodies(eqn):
            return self.through(eqn, args, lambda i, own: self.run(inner[i], own))
        return self.operation(eqn, args)


def union(sets: Iterable[int]) -> int:
    """The union of sets that are held as bits."""
    return functools.reduce(operator.or_, sets, 0)


class Dependence(Analysis[int]):
    """Which inputs each result depends on. A label is a set of inputs, as bits."""

    def constant(self, value: Any) -> int:
        return 0

    def join(self, a: int, b: int) -> int:
        return a | b

    def operation(self, eqn: core.JaxprEqn, args: list[int]) -> list[int]:
        return [union(args)] * len(eqn.outvars)


Reports = dict[Any, PyTree]
"""Values that a rewritten body hands out beside its results."""
Body = Callable[[int, list[Any], PyTree], tuple[list[Any], Reports]]
"""A rewritten body.

It takes the number of one of `bodies(eqn)`, its operands and `extra`, and returns results and
reports.
"""


def rebuild(
    eqn: core.JaxprEqn, operands: Sequence[Any], run: Body, extra: PyTree = None
) -> tuple[list[Any], Reports]:
    """The equation's results and reports, with `run` in place of its bodies.

    A scan slices `extra` and stacks the reports. A cond reports zeros for the branches that it does
    not take, and a while loop reports nothing. A call is inlined, unless it is a `jax.checkpoint`.
    """
    if eqn.primitive is lax.scan_p:
        consts, carry, xs = scan_operands(eqn, operands)

        def scan_round(carry: list[Any], sliced: Any) -> tuple[list[Any], Any]:
            results, reports = run(0, [*consts, *carry, *sliced[0]], sliced[1])
            return results[: len(carry)], (results[len(carry) :], reports)

        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        carry, (ys, reports) = lax.scan(scan_round, carry, (xs, extra), **options)
        return [*carry, *ys], reports
    if eqn.primitive is lax.while_p:
        cond_consts, body_consts, carry = while_operands(eqn, operands)
        return _while_loop(
            lambda carry: run(0, cond_consts + carry, extra)[0][0],
            lambda carry: run(1, body_consts + carry, extra)[0],
            carry,
            is_mapped=bool(bodies(eqn)[0].out_avals[0].shape),
        ), {}
    if eqn.primitive is lax.cond_p:
        numbers = range(len(bodies(eqn)))
        branches = [functools.partial(run, i, list(operands[1:]), extra) for i in numbers]
        return _switch(operands[0], branches)
    call = functools.partial(run, 0, list(operands), extra)
    if params := remat_params(eqn):
        # `prevent_cse` may be given for each operand, and the operands have changed.
        prevent_cse = params["prevent_cse"] is not False
        return jax.checkpoint(call, prevent_cse=prevent_cse, policy=params["policy"])()
    return call()


def _while_loop(
    goes_on: Callable[..., Any], body: Callable[..., list[Any]], carry: list[Any], is_mapped: bool
) -> list[Any]:
    """`lax.while_loop`, also as `vmap` leaves it: with a condition for each of several loops.

    The carry's first axes are then those of the condition, and a loop that has ended stands still.
    """
    if not is_mapped:
        return lax.while_loop(goes_on, body, carry)

    def mapped_round(carry: list[Any]) -> list[Any]:
        running = goes_on(carry)
        masks = (lax.broadcast_in_dim(running, x.shape, range(running.ndim)) for x in carry)
        return list(map(lax.select, masks, body(carry), carry))

    return lax.while_loop(lambda carry: goes_on(carry).any(), mapped_round, carry)


def _switch(index: Any, branches: Sequence[Callable[[], Any]]) -> tuple[list[Any], Reports]:
    functions, shapes = zip(*map(traced, branches), strict=True)
    every = {name: x for _, reports in shapes for name, x in reports.items()}

    def with_zeros(branch: Callable[[], Any]) -> tuple[list[Any], Reports]:
        results, reports = branch()
        return results, jax.tree.map(jnp.zeros_like, every) | reports

    return lax.switch(index, [functools.partial(with_zeros, branch) for branch in functions])
