"""Checking that an optimizer treats a table's rows one by one, so that it may see only some."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
import optax
from jax.extend import core

from dpjax._jaxpr.interpret import interpret, open_jaxpr
from dpjax._jaxpr.primitives import ELEMENTWISE
from dpjax._trees import PyTree

_KNOWN_AS = {
    "scale_by_trust_ratio": "LAMB, LARS and Fromage",
    "FactoredState": "Adafactor",
    "scale_by_factored_rms": "Adafactor",
    "clip_by_block_rms": "Adafactor",
    "scale_by_param_block_rms": "Adafactor",
}
# These apply at a later step what they were given at this one, when the row may not be there.
_DEFERRING = (optax.MultiStepsState, optax.ApplyEvery, optax.ScaleByRpropState)
_WRAPPERS = ("chain", "with_extra_args_support")
_NEUTRAL = {"reduce_sum": 0, "reduce_or": False, "reduce_and": True}


class _Kind(NamedTuple):
    """What is known of an array in the optimizer's update."""

    table: int | None = None
    """The table along whose rows its first axis runs."""
    idle: Any = None
    """Its value, if known, in rows without a gradient."""
    even: bool = False
    """Whether it is the same all along its first axis."""


def read_optimizer(
    optimizer: optax.GradientTransformation,
    update: Callable[[PyTree, PyTree, PyTree], PyTree],
    params: PyTree,
    paths: Mapping[int, str],
    counts: dict[int, int],
    chunks: dict[int, int],
) -> tuple[list[int | None], bool]:
    """The table whose rows each leaf of the state has, and whether rows may go in `chunks`.

    Raises unless `update(grads, params, opt_state)` on `counts` rows of each table gives what it
    would give for those rows of the whole table.
    """
    leaves, structure = jax.tree.flatten(jax.eval_shape(lambda: params))

    def resized(counts: Mapping[int, int]) -> PyTree:
        return structure.unflatten(
            # The probe needs a length unlike the table's own.
            x.update(shape=(counts[n] + (counts[n] == len(x)), *x.shape[1:])) if n in counts else x
            for n, x in enumerate(leaves)
        )

    whole = jax.eval_shape(optimizer.init, resized({}))
    owners: list[int | None] = [None] * len(jax.tree.leaves(whole))
    for n, path in paths.items():
        part = jax.eval_shape(optimizer.init, resized({n: counts[n]}))
        if jax.tree.structure(part) != jax.tree.structure(whole):
            _refuse(path, "the optimizer", "chooses by the table's size; label it by its path")
        for i, (a, b) in enumerate(zip(*map(jax.tree.leaves, (whole, part)), strict=True)):
            if a.shape != b.shape:
                holder = _holder(whole, a)
                if a.shape[:1] != leaves[n].shape[:1] or a.shape[1:] != b.shape[1:]:
                    _refuse(path, type(holder).__name__, "keeps state that is not row by row")
                owners[i] = n
        for node in jax.tree.leaves(whole, lambda x: isinstance(x, _DEFERRING)):
            if isinstance(node, _DEFERRING) and _owns(node, whole, owners, n):
                _refuse(
                    path,
                    type(node).__name__,
                    "holds gradients back (to add up batches, use accumulate)",
                )

    def trace(params: PyTree) -> Any:
        return jax.make_jaxpr(update)(params, params, jax.eval_shape(optimizer.init, params))

    kinds = [_Kind(n, 0) if n in paths else _Kind() for n in range(len(leaves))]
    kinds += [_Kind(kind.table) for kind in kinds] + [_Kind(n) for n in owners]
    full = trace(resized({}))
    takes_norms = _check(full, kinds, paths)
    if name := _first_difference(full, trace(resized(counts))):
        _refuse("', '".join(paths.values()), name, "depends on the number of rows")
    if takes_norms or full.effects or not chunks:
        return owners, False
    return owners, not _first_difference(full, trace(resized(counts | chunks)))


def _first_difference(*jaxprs: Any) -> str | None:
    """The name of the transformation in which two traces part, if they do."""
    for a, b in itertools.zip_longest(*map(_outline, jaxprs)):
        if not a or not b or a[1:] != b[1:]:
            return _transformation((a or b)[0])
    return None


def _outline(jaxpr: Any, outer: Any = None) -> Iterator[tuple[Any, ...]]:
    """The operations, their constants and their wiring, without shapes. Each has its equation."""
    jaxpr = open_jaxpr(jaxpr)
    made = [v for eqn in jaxpr.eqns for v in eqn.outvars]
    numbers = {v: i for i, v in enumerate([*jaxpr.constvars, *jaxpr.invars, *made])}

    def named(atoms: Any) -> list[Any]:
        return [repr(v.val) if isinstance(v, core.Literal) else numbers[v] for v in atoms]

    for eqn in jaxpr.eqns:
        yield outer or eqn, eqn.primitive.name, named(eqn.invars)
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _outline(inner, outer or eqn)
    yield outer, named(jaxpr.outvars)


def _owns(node: PyTree, state: PyTree, owners: list[int | None], table: int) -> bool:
    inside = {id(x) for x in jax.tree.leaves(node)}
    return any(
        id(x) in inside for x, n in zip(jax.tree.leaves(state), owners, strict=True) if n == table
    )


def _holder(state: PyTree, leaf: Any) -> Any:
    """The innermost of Optax's named states that holds `leaf`."""
    for child in jax.tree.leaves(state, lambda x: x is not state and hasattr(x, "_fields")):
        if child is not leaf and any(x is leaf for x in jax.tree.leaves(child)):
            return _holder(child, leaf)
    return state


def _refuse(path: str, name: str, reason: str) -> NoReturn:
    name += f" (as in {_KNOWN_AS[name]})" if name in _KNOWN_AS else ""
    raise ValueError(
        f"the sparse table '{path}' cannot be updated row by row: {name} {reason}. Give the table "
        "an optimizer such as SGD, Adagrad or Adam with optax.multi_transform, or leave it out of "
        "sparse."
    )


def _transformation(eqn: core.JaxprEqn | None) -> str:
    """The name of the Optax transformation that made `eqn`."""
    frames: Any = eqn.source_info.traceback.frames if eqn and eqn.source_info.traceback else []
    names = (re.match(r"(\w+)\.(<locals>\.)?_?update(_fn)?\b", f.function_name) for f in frames)
    return next((name[1] for name in names if name and name[1] not in _WRAPPERS), "the optimizer")


def _check(jaxpr: Any, kinds: list[_Kind], paths: Mapping[int, str]) -> bool:
    """Refuses what mixes rows, but for a reduction of the gradient. Tells if there is one."""
    reductions = []

    def constant(value: Any) -> _Kind:
        known = not isinstance(value, jax.core.Tracer) and np.ndim(value) == 0
        return _Kind(idle=value if known else None)

    def rule(eqn: core.JaxprEqn, args: list[_Kind], outer: str | None = None) -> list[_Kind]:
        name, who = eqn.primitive.name, outer or _transformation(eqn)

        def enter(jaxpr: Any, args: list[_Kind]) -> list[_Kind]:
            return interpret(jaxpr, args, lambda eqn, args: rule(eqn, args, who), constant)

        inner = list(core.jaxprs_in_params(eqn.params))
        if name == "cond":
            branches = zip(*(enter(branch, args[1:]) for branch in inner), strict=True)
            return [_either(results) for results in branches]
        if name in ("jit", "custom_jvp_call", "remat2") and len(inner) == 1:
            return enter(eqn.params.get("jaxpr", inner[0]), args)
        kind = _through(eqn, args)
        if kind is None:
            table = next(arg.table for arg in args if arg.table is not None)
            _refuse(
                paths[table],
                who,
                f"mixes rows or treats them by their position, in {name} (a norm over rows must "
                "be a sum over the bare gradient)",
            )
        if kind.table is None and any(arg.table is not None for arg in args):
            reductions.append(eqn)
        return [kind] * len(eqn.outvars)

    interpret(jaxpr, kinds, rule, constant)
    return bool(reductions)


def _either(kinds: Any) -> _Kind:
    table = next((kind.table for kind in kinds if kind.table is not None), None)
    same = all(kind.idle is not None and kind.idle == kinds[0].idle for kind in kinds)
    return _Kind(table, kinds[0].idle if same else None, all(kind.even for kind in kinds))


def _through(eqn: core.JaxprEqn, args: list[_Kind]) -> _Kind | None:
    """The kind of the result, or None if rows with a gradient depend on rows without."""
    name, params = eqn.primitive.name, eqn.params
    shapes = [v.aval.shape for v in eqn.invars]  # type: ignore[attr-defined]
    tables = {arg.table for arg in args} - {None}
    even = [arg.even or shape[:1] in ((), (1,)) for arg, shape in zip(args, shapes, strict=True)]
    if name in ELEMENTWISE:
        if not tables:
            return _Kind(None, _idle(eqn, args), all(even))
        fits = all(flat or arg.table is not None for arg, flat in zip(args, even, strict=True))
        return _Kind(tables.pop(), _idle(eqn, args)) if fits and len(tables) == 1 else None
    if name == "broadcast_in_dim":
        in_place = 0 in params["broadcast_dimensions"]
        if not tables:
            return args[0]._replace(even=even[0] or not in_place)
        return args[0] if in_place else None
    if not tables:
        return _Kind()
    if name in ("reshape", "squeeze"):
        moved = 0 in params["dimensions"] if name == "squeeze" else params["dimensions"]
        same = eqn.outvars[0].aval.shape[:1] == shapes[0][:1]  # type: ignore[attr-defined]
        return args[0] if same and not moved else None
    if name.startswith("reduce_") and "axes" in params:
        if 0 not in params["axes"]:
            return _Kind(args[0].table, 0 if args[0].idle == 0 and "sum" in name else None)
        return _Kind() if name in _NEUTRAL and args[0].idle == _NEUTRAL[name] else None
    return None


def _idle(eqn: core.JaxprEqn, args: list[_Kind]) -> Any:
    name, values = eqn.primitive.name, [arg.idle for arg in args]
    if (name == "mul" and 0 in values) or (name == "div" and values[0] == 0):
        return 0
    if name == "select_n":
        return _either(args[1:]).idle
    if any(value is None for value in values):
        return None
    with jax.core.eval_context():
        scalars = [np.asarray(x, v.aval.dtype) for x, v in zip(values, eqn.invars, strict=True)]  # type: ignore[attr-defined]
        return np.asarray(eqn.primitive.bind(*scalars, **eqn.params)).item()
