"""The values that a step holds when it needs the most memory, estimated from its trace.

It follows XLA roughly: elementwise results are not stored unless a product or a loop reads them,
and results go where their caller or the donated state has room. Only compiling gives the real peak.
"""

import collections
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from dpjax._jaxpr.atoms import nbytes, variables
from dpjax._jaxpr.control_flow import bodies, scan_operands
from dpjax._jaxpr.primitives import Trait, callee, has, inner_jaxprs, is_identity
from dpjax._jaxpr.programs import Program, flattened
from dpjax._memory.regions import pruned

_FUSED = Trait.FUSIBLE | Trait.RANDOM


class Buffer(NamedTuple):
    var: Any
    eqn: core.JaxprEqn
    """The equation that computes it. For a stack, that is the one inside the scan."""

    @property
    def nbytes(self) -> int:
        return nbytes([self.var])


def total(buffers: list[Buffer]) -> int:
    return sum(x.nbytes for x in buffers)


def at_peak(jaxpr: Any) -> list[Buffer]:
    """The temporary values that are live at once where they take the most bytes."""
    return _at_peak(_flat(jaxpr))


def _flat(jaxpr: Any) -> Program:
    program = flattened(
        jaxpr, lambda eqn: is_identity(eqn) or callee(eqn) is not None, keep_lines=True
    )
    return pruned(program)


def _at_peak(program: Program) -> list[Buffer]:
    sources = _sources(program)
    given = set(variables(program.outvars))
    stored = [eqn for eqn in program.eqns if any(sources[v] == {v} for v in eqn.outvars)]
    last_read = {
        source: i
        for i, eqn in enumerate(stored)
        for v in variables(eqn.invars)
        for source in sources.get(v, ())
    }
    live: dict[Any, Buffer] = {}
    ending, now, most, found = collections.defaultdict(list), 0, 0, list[Buffer]()
    for i, eqn in enumerate(stored):
        inner = [] if has(eqn, Trait.KERNEL) else list(map(_flat, bodies(eqn) or inner_jaxprs(eqn)))
        inside = max(map(_at_peak, inner), key=total, default=[])
        for place, v in enumerate(eqn.outvars):
            if v in last_read and v not in given:
                is_stack = eqn.primitive is lax.scan_p
                live[v] = Buffer(v, (is_stack and _maker(inner[0], place)) or eqn)
                now += nbytes([v])
                ending[last_read[v]].append(v)
        if now + total(inside) > most:
            most, found = now + total(inside), [*live.values(), *inside]
        now -= total([live.pop(v) for v in ending.pop(i, [])])
    return found


def _maker(body: Program, place: int) -> core.JaxprEqn | None:
    result = body.outvars[place]
    return next((eqn for eqn in body.eqns if any(v is result for v in eqn.outvars)), None)


def _sources(program: Program) -> dict[Any, set[Any]]:
    """For each value, the stored ones that it is computed from: itself, if it is stored."""
    readers = collections.Counter(v for eqn in program.eqns for v in set(variables(eqn.invars)))
    needed_whole = set(variables(program.outvars))
    for eqn in reversed(program.eqns):
        if eqn.primitive is lax.scan_p:  # A carry starts in the buffer of the loop's result.
            consts, _, stacks = scan_operands(eqn, eqn.invars)
            needed_whole.update(variables(consts + stacks))
        elif _is_view(eqn):
            if needed_whole.intersection(eqn.outvars):
                needed_whole.update(variables(eqn.invars))
        elif not _is_fused(eqn) and not has(eqn, Trait.REDUCES | Trait.SCATTERS):
            needed_whole.update(variables(eqn.invars))
    sources: dict[Any, set[Any]] = {}
    for eqn in program.eqns:
        read = set().union(*(sources.get(v, ()) for v in variables(eqn.invars)))
        for v in eqn.outvars:
            # Otherwise a residual stream would keep the results of all layers alive.
            is_shared = readers[v] > 1 and nbytes(read) > nbytes([v])
            is_stored = not _is_fused(eqn) or v in needed_whole or is_shared
            sources[v] = {v} if is_stored and not _is_view(eqn) else read
    return sources


def _is_fused(eqn: core.JaxprEqn) -> bool:
    return has(eqn, _FUSED) or eqn.primitive in (lax.iota_p, lax.dynamic_slice_p, lax.gather_p)


def _is_view(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive in (lax.reshape_p, lax.squeeze_p, lax.transpose_p)
