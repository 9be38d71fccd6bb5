"""Whether a result may differ between devices, and whether the mask had a part in it.

A user's own collective sums or gathers whatever it is given, padding too. dpjax cannot rewrite it,
but it can see that `ctx.mask` never reached it, and refuse padded batches.
"""

import enum
from typing import Any

import jax
from jax.extend import core

from dpjax._core.trees import PyTree
from dpjax._jaxpr import primitives
from dpjax._jaxpr.atoms import atoms_of, is_ref, open_jaxpr
from dpjax._jaxpr.control_flow import Analysis
from dpjax._jaxpr.primitives import Trait, equations, has, rule_of


class Taint(enum.Flag):
    NOTHING = 0
    DATA = enum.auto()
    MASK = enum.auto()
    DEVICE = enum.auto()
    """It may differ between devices."""
    GATHERED = enum.auto()
    """It depends on other devices' rows, which the mask may yet be applied to."""
    SUMMED = enum.auto()
    """It depends on a sum of all devices' data."""
    SUMMED_PADDING = enum.auto()
    """It depends on such a sum, and the mask had no part in that sum."""


def label(tree: PyTree, taint: Taint | int) -> PyTree:
    return jax.tree.map(lambda _: taint, tree)


class Taints(Analysis[Taint]):
    """Follows taints through a jaxpr.

    Where this analysis is unsure, a result depends on the data and not on the mask.
    """

    def __init__(self) -> None:
        self._stored = Taint.NOTHING  # In any `jax.Ref` so far.

    def constant(self, value: Any) -> Taint:
        return Taint.NOTHING

    def join(self, a: Taint, b: Taint) -> Taint:
        return a | b

    def operation(self, eqn: core.JaxprEqn, args: list[Taint]) -> list[Taint]:
        if primitives.is_collective(eqn):
            return [_after_collective(eqn, self._mixed(args))] * len(eqn.outvars)
        taint = self.join_all([Taint.NOTHING, *args])
        if any(map(is_ref, atoms_of(eqn))):
            self._stored = taint = self._mixed([self._stored, *args])
        for inner in primitives.inner_jaxprs(eqn):
            if any(map(primitives.is_collective, equations(inner))):
                # Which operand goes where is unknown.
                unknown = [self._mixed(args)] * len(open_jaxpr(inner).invars)
                taint = self.join_all([taint, *self.run(inner, unknown)])
        return [taint] * len(eqn.outvars)

    def _mixed(self, args: list[Taint]) -> Taint:
        """The taint of a value that may be any of `args`. A masked one excuses no other."""
        taint = self.join_all([Taint.NOTHING, *args])
        unmasked = any(Taint.DATA in x and Taint.MASK not in x for x in args)
        return taint & ~Taint.MASK if unmasked else taint


def _after_collective(eqn: core.JaxprEqn, taint: Taint) -> Taint:
    op, moves_rows = rule_of(eqn).op, has(eqn, Trait.ALL_GATHER | Trait.PERMUTES)
    if Taint.DATA in taint and moves_rows:
        taint |= Taint.GATHERED
    elif Taint.DATA in taint and op not in ("max", "min"):  # Repeated rows change neither of those.
        # The mask is used up: what BatchNorm returns has padded rows like any other layer's.
        padding = Taint.NOTHING if Taint.MASK in taint else Taint.SUMMED_PADDING
        taint = taint & ~Taint.MASK | Taint.SUMMED | padding
    if not op and not has(eqn, Trait.ALL_GATHER):
        return taint | Taint.DEVICE
    return taint if eqn.params.get("axis_index_groups") else taint & ~Taint.DEVICE
