"""Carrying labels from a jaxpr's inputs to its outputs, through calls, loops and branches.

This is abstract interpretation. An `Analysis` says what a label is and what a single operation does
to it. Control flow is the same for all of them, and is here.
"""

import abc
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from jax import lax
from jax.extend import core

from dpjax._jaxpr.interpret import interpret
from dpjax._jaxpr.primitives import callee
from dpjax._runtime.compat import scan_layout

Label = TypeVar("Label")


def settle(
    join: Callable[[Label, Label], Label], carry: list[Label], body: Callable[..., list[Label]]
) -> list[Label]:
    """The labels of a loop's carry after any number of rounds."""
    while carry != (after := list(map(join, carry, body(carry)))):
        carry = after
    return carry


def union(sets: Iterable[int]) -> int:
    """Of sets that are held as bits."""
    return functools.reduce(operator.or_, sets, 0)


class Analysis(abc.ABC, Generic[Label]):
    @abc.abstractmethod
    def constant(self, value: Any) -> Label: ...

    @abc.abstractmethod
    def join(self, a: Label, b: Label) -> Label:
        """The label of a value that may be either."""

    @abc.abstractmethod
    def chosen_by(self, condition: Label, value: Label) -> Label:
        """The label of a value that a branch or the end of a loop decides."""

    @abc.abstractmethod
    def operation(self, eqn: core.JaxprEqn, args: list[Label]) -> list[Label]: ...

    def run(self, jaxpr: Any, args: Sequence[Label]) -> list[Label]:
        return interpret(jaxpr, args, self.equation, self.constant)

    def join_all(self, labels: Iterable[Label]) -> Label:
        return functools.reduce(self.join, labels)

    def equation(self, eqn: core.JaxprEqn, args: list[Label]) -> list[Label]:
        params = eqn.params
        if eqn.primitive is lax.scan_p:
            start, carried = scan_layout(eqn)
            consts, xs = args[:start], args[start + carried :]

            def body(carry: list[Label]) -> list[Label]:
                return self.run(params["jaxpr"], consts + carry + xs)

            carry = settle(self.join, args[start : start + carried], body)
            return carry + body(carry)[carried:]
        if eqn.primitive is lax.while_p:
            middle = params["cond_nconsts"]
            start = middle + params["body_nconsts"]

            def round_(carry: list[Label]) -> list[Label]:
                (goes_on,) = self.run(params["cond_jaxpr"], args[:middle] + carry)
                carry = self.run(params["body_jaxpr"], args[middle:start] + carry)
                return [self.chosen_by(goes_on, label) for label in carry]

            return settle(self.join, args[start:], round_)
        if eqn.primitive is lax.cond_p:
            branches = [self.run(branch, args[1:]) for branch in params["branches"]]
            return [self.chosen_by(args[0], self.join_all(x)) for x in zip(*branches, strict=True)]
        inner = callee(eqn)
        return self.operation(eqn, args) if inner is None else self.run(inner, args)


class Dependence(Analysis[int]):
    """Labels are sets of inputs, as bits."""

    def constant(self, value: Any) -> int:
        return 0

    def join(self, a: int, b: int) -> int:
        return a | b

    def chosen_by(self, condition: int, value: int) -> int:
        return condition | value

    def operation(self, eqn: core.JaxprEqn, args: list[int]) -> list[int]:
        return [union(args)] * len(eqn.outvars)
