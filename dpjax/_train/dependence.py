"""What each result of a traced function depends on."""

import enum
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core

from dpjax._train.jaxprs import interpret, open_jaxpr
from dpjax._trees import PyTree
from dpjax._world.compat import scan_layout
from dpjax._world.join import AXIS


class On(enum.Flag):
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
    """The mask had no part in that sum."""


def label(tree: PyTree, on: On) -> PyTree:
    return jax.tree.map(lambda _: on, tree)


def trace_dependence(jaxpr: Any, inputs: Sequence[On]) -> list[On]:
    """Carries the inputs' labels to the outputs. Where unsure, it says "depends"."""
    return interpret(jaxpr, inputs, _through, lambda _: On.NOTHING)


def settle(carry: list[On], advance: Callable[[list[On]], list[On]]) -> list[On]:
    """The labels of a loop's carry after any number of rounds."""
    while carry != (after := [a | b for a, b in zip(carry, advance(carry), strict=True)]):
        carry = after
    return carry


def _union(labels: Iterable[On]) -> On:
    return functools.reduce(operator.or_, labels, On.NOTHING)


def _over_data(eqn: core.JaxprEqn) -> bool:
    axes = eqn.params.get("axes", eqn.params.get("axis_name"))
    return AXIS in (axes if isinstance(axes, tuple) else (axes,))


def _through(eqn: core.JaxprEqn, inputs: list[On]) -> list[On]:
    name = eqn.primitive.name
    inner = list(core.jaxprs_in_params(eqn.params))
    if name == "scan":
        consts, carried = scan_layout(eqn)

        def body(carry: list[On]) -> list[On]:
            return trace_dependence(inner[0], inputs[:consts] + carry + inputs[consts + carried :])

        carry = settle(inputs[consts : consts + carried], lambda carry: body(carry)[:carried])
        return carry + body(carry)[carried:]
    if name == "cond":
        branches = [trace_dependence(branch, inputs[1:]) for branch in inner]
        return [_union(outputs) | inputs[0] for outputs in zip(*branches, strict=True)]
    if len(inner) == 1 and name in ("jit", "remat2", "custom_jvp_call", "custom_vjp_call"):
        return trace_dependence(inner[0], inputs)
    on = _union(inputs)
    for jaxpr in inner:
        on |= _union(trace_dependence(jaxpr, [on] * len(open_jaxpr(jaxpr).invars)))
    if name == "axis_index":
        on = On.DEVICE
    elif name in ("psum", "all_gather", "pmax", "pmin") and _over_data(eqn):
        # Padding repeats real rows, which changes no maximum or minimum.
        if On.DATA in on and name == "all_gather":
            on |= On.GATHERED
        if On.DATA in on and name == "psum":
            # The mask is used up: what BatchNorm returns has padded rows like any other layer's.
            on = on & ~On.MASK | On.SUMMED | (On.NOTHING if On.MASK in on else On.SUMMED_PADDING)
        if eqn.params.get("axis_index_groups") is None:
            on &= ~On.DEVICE
    return [on] * len(eqn.outvars)
