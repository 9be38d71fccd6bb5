"""Traces as flat lists of equations, which can be matched with each other and cut."""

import collections
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from dpjax._jaxpr.atoms import atoms_of, dtype_of, open_jaxpr, rank_of, variables
from dpjax._jaxpr.interpret import interpret
from dpjax._jaxpr.primitives import callee, is_identity
from dpjax._jaxpr.source_lines import is_installed


class Program(NamedTuple):
    """A list of equations that interpreters read as a jaxpr. All its constants are literals."""

    invars: Sequence[Any]
    eqns: Sequence[core.JaxprEqn]
    outvars: Sequence[Any]
    constvars: Sequence[Any] = ()


def flattened(
    jaxpr: Any, inlines: Callable[[core.JaxprEqn], bool], keep_lines: bool = False
) -> Program:
    """`jaxpr` with the calls and identities that `inlines` picks replaced by what they do.

    With `keep_lines`, a library's equations get the source line of its call, which they lack.
    """
    eqns: list[core.JaxprEqn] = []

    def literal(value: Any) -> core.Literal:
        return core.Literal(value, jax.typeof(value))

    def rule(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        if inlines(eqn) and is_identity(eqn):
            return operands
        if inlines(eqn):
            start, results = len(eqns), interpret(callee(eqn), operands, rule, literal)
            if keep_lines and is_installed(callee(eqn)):
                eqns[start:] = (own.replace(source_info=eqn.source_info) for own in eqns[start:])
            return results
        # New variables, since two calls may share one body.
        results = [core.Var(v.aval) for v in eqn.outvars]
        eqns.append(eqn.replace(invars=operands, outvars=results))
        return results

    invars = open_jaxpr(jaxpr).invars
    return Program(invars, eqns, interpret(jaxpr, invars, rule, literal))


def in_common(
    programs: Sequence[Program], is_wanted: Callable[[core.JaxprEqn], bool]
) -> list[Program]:
    """Each program's part that all have, in the first one's order and without results.

    Equations match if they apply one primitive to operands that match. Their parameters, their
    literals and the lengths of their axes may differ.
    """
    numbers: dict[Hashable, int] = {}

    def numbered(program: Program) -> dict[int, core.JaxprEqn]:
        names: dict[Any, Hashable] = {v: i for i, v in enumerate(program.invars)}
        repeats, found = collections.Counter[Hashable](), {}
        for eqn in program.eqns:
            if not is_wanted(eqn) or any(v not in names for v in variables(eqn.invars)):
                continue
            operands = (None if isinstance(v, core.Literal) else names[v] for v in eqn.invars)
            types = ((rank_of(v), dtype_of(v)) for v in atoms_of(eqn))
            key = eqn.primitive, tuple(operands), tuple(types)
            repeats[key] += 1
            number = numbers.setdefault((key, repeats[key]), len(numbers))
            names.update((v, (number, i)) for i, v in enumerate(eqn.outvars))
            found[number] = eqn
        return found

    each = list(map(numbered, programs))
    shared = [number for number in each[0] if all(number in own for own in each)]
    pairs = zip(programs, each, strict=True)
    return [Program(program.invars, [own[n] for n in shared], []) for program, own in pairs]


def needed(
    eqns: Sequence[core.JaxprEqn],
    results: Sequence[Any],
    given: Collection[Any] = (),
    must_run: Callable[[core.JaxprEqn], bool] = lambda eqn: False,
) -> tuple[list[core.JaxprEqn], set[Any]]:
    """The equations that compute `results` from `given` and the inputs, and all that they read."""
    read, found = set(variables(results)), []
    for eqn in reversed(eqns):
        if must_run(eqn) or any(v in read and v not in given for v in eqn.outvars):
            read.update(variables(eqn.invars))
            found.append(eqn)
    return found[::-1], read
