"""Evaluating a traced function one equation at a time."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax import lax
from jax.extend import core, source_info_util

from dpjax._core.trees import PyTree
from dpjax._jaxpr.atoms import open_jaxpr
from dpjax._jaxpr.primitives import Trait, has
from dpjax._runtime.compat import INLINE_WHILE_TRACING

_OFTEN = 4  # Repeats from which a `jit` saves more time than tracing it takes.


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
    evaluate(inner.eqns, values, rule, constant)
    return read(values, inner.outvars, constant)


def evaluate(
    eqns: Sequence[core.JaxprEqn],
    values: dict[Any, Any],
    rule: Callable[[core.JaxprEqn, list[Any]], Sequence[Any]],
    constant: Callable[[Any], Any] = lambda value: value,
) -> None:
    """Runs `rule` in place of each equation, and adds its results to the variables' `values`."""
    for eqn in eqns:
        values.update(zip(eqn.outvars, rule(eqn, read(values, eqn.invars, constant)), strict=True))


def read(
    values: dict[Any, Any],
    atoms: Sequence[Any],
    constant: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    return [constant(v.val) if isinstance(v, core.Literal) else values[v] for v in atoms]


def as_function(jaxpr: Any) -> Callable[..., list[Any]]:
    """The jaxpr as a function that is quick to differentiate where layers repeat.

    JAX derives each equation's derivative anew, and remembers only those of a `jit`. So an equation
    that occurs often runs under one, which is inlined and leaves no trace in the program.
    """

    def signature(eqn: core.JaxprEqn) -> Any:
        if not has(eqn, Trait.FUSIBLE) and eqn.primitive is not lax.dot_general_p:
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


def replaying(jaxpr: Any, shapes: PyTree) -> Callable[..., PyTree]:
    """The jaxpr as a function of pytrees, whose results have the structure of `shapes`."""
    structure = jax.tree.structure(shapes)
    return lambda *args: structure.unflatten(core.jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args)))


def traced(fn: Callable[[], PyTree]) -> tuple[Callable[[], PyTree], PyTree]:
    """`fn`, traced once so that calling it runs no Python of its own, and its results' shapes."""
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)()
    return replaying(jaxpr, shapes), shapes


def no_mesh() -> AbstractContextManager[Any]:
    """Inside `shard_map`, traces as for one device. The names of mapped axes stay bound."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def without_sharding(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)


def outside_mesh(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fn(*args)`, traced on types that know of no mesh.

    Under a mesh, arguments and constants differ in their sharding. Libraries that compare the types
    of their values then refuse them, as Equinox's backward rules do.
    """
    types = jax.tree.map(lambda x: without_sharding(jax.typeof(x)), args)
    with no_mesh():
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*types)
    return replaying(jaxpr, shapes)(*args)
