"""Evaluating a traced function one equation at a time."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core, source_info_util

from dpjax._jaxpr.primitives import FUSIBLE, inner_jaxprs
from dpjax._runtime.compat import INLINE_WHILE_TRACING, remat_params, scan_layout

_OFTEN = 4  # Repeats from which a `jit` saves more time than tracing it takes.


def open_jaxpr(jaxpr: Any) -> core.Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def shape_of(atom: Any) -> tuple[int, ...]:
    """Of a variable or literal. A token has none."""
    return getattr(atom.aval, "shape", ())


def nbytes(atoms: Iterable[Any]) -> int:
    """Of variables and literals, scalars aside."""
    return sum(math.prod(shape_of(x)) * x.aval.dtype.itemsize for x in atoms if shape_of(x))


def equations(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """Every equation, nested ones too."""
    for eqn in open_jaxpr(jaxpr).eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from equations(inner)


def constants(jaxpr: Any) -> Iterator[Any]:
    """Every value that is part of the program, in nested jaxprs too."""
    yield from getattr(jaxpr, "consts", ())
    jaxpr = open_jaxpr(jaxpr)
    atoms = [*(v for eqn in jaxpr.eqns for v in eqn.invars), *jaxpr.outvars]
    yield from (v.val for v in atoms if isinstance(v, core.Literal))
    for eqn in jaxpr.eqns:
        for value in jax.tree.leaves(eqn.params):
            if hasattr(value, "eqns"):
                yield from constants(value)


def bind(
    eqn: core.JaxprEqn, args: Sequence[Any], fn: Callable[..., list[Any]] | None = None
) -> list[Any]:
    """The equation's results, or those of `fn`, under the user's own names and source lines."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        return fn(*args) if fn else _apply(eqn, *args)


def _apply(eqn: core.JaxprEqn, *args: Any) -> list[Any]:
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def interpret(
    jaxpr: Any,
    args: Sequence[Any],
    rule: Callable[[core.JaxprEqn, list[Any]], Sequence[Any]],
    constant: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    """Runs `jaxpr` with `rule` in place of each equation, and `constant` around each constant."""
    inner = open_jaxpr(jaxpr)
    values = dict(zip(inner.invars, args, strict=True))
    consts = getattr(jaxpr, "consts", [None] * len(inner.constvars))
    values.update(zip(inner.constvars, map(constant, consts), strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [constant(v.val) if isinstance(v, core.Literal) else values[v] for v in atoms]

    for eqn in inner.eqns:
        values.update(zip(eqn.outvars, rule(eqn, read(eqn.invars)), strict=True))
    return read(inner.outvars)


def as_function(jaxpr: Any) -> Callable[..., list[Any]]:
    """Like `jaxpr_as_fun`, but several times as quick to differentiate if layers repeat.

    JAX derives each equation's derivative anew, and remembers only those of a `jit`. So an equation
    that occurs often runs under one, which is inlined and leaves no trace in the program.
    """

    def signature(eqn: core.JaxprEqn) -> Any:
        if eqn.primitive.name not in FUSIBLE and eqn.primitive is not lax.dot_general_p:
            return None
        return eqn.primitive, tuple(eqn.params.items()), *(x.aval for x in eqn.invars)

    signatures = {id(eqn): signature(eqn) for eqn in open_jaxpr(jaxpr).eqns}
    counts, shared = collections.Counter(signatures.values()), {}

    def rule(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        if not (key := signatures[id(eqn)]) or counts[key] < _OFTEN:
            return bind(eqn, args)
        if key not in shared:
            shared[key] = jax.jit(functools.partial(_apply, eqn), inline=INLINE_WHILE_TRACING)
        return bind(eqn, args, shared[key])

    return lambda *args: interpret(jaxpr, args, rule)


def rescan(
    eqn: core.JaxprEqn,
    args: Sequence[Any],
    run: Callable[[list[Any], Any], tuple[list[Any], Any]],
    extra: Any,
) -> tuple[list[Any], Any]:
    """A scan's results with `run(operands, extra) -> (results, more)` as its body, and `more`."""
    consts, carried = scan_layout(eqn)

    def body(carry: list[Any], xs: Any) -> tuple[list[Any], Any]:
        results, more = run([*args[:consts], *carry, *xs[0]], xs[1])
        return results[:carried], (results[carried:], more)

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    xs = args[consts + carried :], extra
    carry, (ys, more) = lax.scan(body, list(args[consts : consts + carried]), xs, **options)
    return [*carry, *ys], more


def recheckpoint(eqn: core.JaxprEqn, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` under the equation's `jax.checkpoint`."""
    params: Any = remat_params(eqn)
    # `prevent_cse` may be given for each operand, and those have changed.
    prevent_cse = params["prevent_cse"] is not False
    return jax.checkpoint(fn, prevent_cse=prevent_cse, policy=params["policy"])
