"""A traced function as a graph whose nodes can be run in any order, with barriers between them.

XLA ignores the order in which a program was written, and keeps only its dependencies. So the one
way to order two operations is a *tie*: the result of one and an operand of the other pass through
the same `optimization_barrier`. It costs nothing at run time, but nothing is fused across it.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from jax import lax
from jax.extend import core, source_info_util

from dpjax._jaxpr import primitives
from dpjax._jaxpr.atoms import nbytes, shape_of
from dpjax._jaxpr.interpret import bind, interpret
from dpjax._runtime.compat import has_side_effects


@dataclasses.dataclass(eq=False)
class Value:
    array: Any = None
    source: "Node | None" = None
    shape: tuple[int, ...] = ()
    nbytes: int = 0


@dataclasses.dataclass(eq=False)
class Node:
    number: int
    eqn: core.JaxprEqn
    operands: list[Value]
    after: list["Node"]
    """The nodes that must run first."""
    calls: Any
    """The name stack of the calls that it was inlined from."""
    results: list[Value] = dataclasses.field(default_factory=list)
    has_run: bool = False

    @property
    def scope(self) -> str:
        return str(self.calls + self.eqn.source_info.name_stack)


class Graph:
    """The graph of a jaxpr without arguments, with the calls that `inline` picks inlined."""

    def __init__(self, jaxpr: Any, inline: Callable[[core.JaxprEqn], bool]) -> None:
        self._inline = inline
        self._count, self._effects = 0, list[Node]()
        self.results: list[Value] = self._read(jaxpr, [], source_info_util.new_name_stack())
        self.nodes = _pending([*sources(self.results), *self._effects])
        """The nodes in the traced order, without dead code, which a tie would revive."""

    def _read(self, jaxpr: Any, args: list[Value], calls: Any) -> list[Value]:
        def add(eqn: core.JaxprEqn, operands: list[Value]) -> list[Value]:
            if self._inline(eqn):
                inner = calls + eqn.source_info.name_stack
                return self._read(primitives.callee(eqn), operands, inner)
            self._count += 1
            node = Node(self._count, eqn, operands, sources(operands), calls)
            node.results = [Value(None, node, shape_of(v), nbytes([v])) for v in eqn.outvars]
            if has_side_effects(eqn):  # Prints and writes to a `jax.Ref` keep their order.
                node.after += self._effects
                self._effects = [node]
            return node.results

        return interpret(jaxpr, args, add, lambda x: Value(x, shape=getattr(x, "shape", ())))

    def finish(self) -> list[Any]:
        """Runs whatever is left, and returns the jaxpr's results."""
        run(self.nodes)
        return [value.array for value in self.results]


def sources(values: Iterable[Value]) -> list[Node]:
    return [value.source for value in values if value.source]


def inputs_of(values: Iterable[Value]) -> list[Value]:
    """The function's own inputs among what is still to be read to compute `values`."""
    return [x for node in _pending(sources(values)) for x in node.operands if not x.source]


def _pending(nodes: Iterable[Node]) -> list[Node]:
    """The nodes that have not run, among `nodes` and their ancestors, in the traced order."""
    found, stack = set(), list(nodes)
    while stack:
        if not (node := stack.pop()).has_run and node not in found:
            found.add(node)
            stack += node.after
    return sorted(found, key=lambda node: node.number)


def run(nodes: Iterable[Node]) -> None:
    """Runs `nodes`, and first whatever they need."""
    names = source_info_util.current_name_stack()
    for node in _pending(nodes):
        with source_info_util.set_name_stack(names + node.calls):
            arrays = bind(node.eqn, [value.array for value in node.operands])
        for value, array in zip(node.results, arrays, strict=True):
            value.array = array
        node.has_run = True


def tie(values: Iterable[Value]) -> None:
    """From now on, whatever reads one of `values` waits until all of them are computed."""
    values = list(dict.fromkeys(values))
    run(sources(values))
    if len(values) > 1:
        arrays = lax.optimization_barrier([value.array for value in values])
        for value, array in zip(values, arrays, strict=True):
            value.array = array
