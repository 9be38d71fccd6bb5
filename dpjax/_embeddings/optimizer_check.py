"""Checking that an optimizer treats a table's rows one by one, so that it may see only some.

A lazy update shows the optimizer only the rows that have a gradient. That is wrong for one that
mixes rows or depends on their number. So its update is traced twice, on the whole table and on a
few rows, and the two traces must agree but for shapes. Then the whole trace is read for operations
across rows. One kind is allowed: a sum to which *idle* rows, those without a gradient, add zero,
as in clipping by global norm.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
import optax
from jax import lax
from jax.extend import core, source_info_util

from dpjax._core.optimizers import states_of
from dpjax._core.placement import Split
from dpjax._core.trees import Path, PyTree, by_path, from_paths
from dpjax._jaxpr import primitives
from dpjax._jaxpr.atoms import dtype_of, open_jaxpr, shape_of
from dpjax._jaxpr.control_flow import Analysis
from dpjax._jaxpr.primitives import Trait, has
from dpjax._partition.reshard import neutral
from dpjax._partition.strategies import by_labels

# These apply a gradient at a later step, which may not show the optimizer that row.
_DEFERRING = (optax.MultiStepsState, optax.ApplyEvery, optax.ScaleByRpropState)
_LINE_SEARCHES = (optax.ScaleByBacktrackingLinesearchState, optax.ScaleByZoomLinesearchState)
_SAM = (
    "optax.contrib.sam moves the parameters away and back, over gradients that may touch other rows"
)


class _Kind(NamedTuple):
    """What is known of an array in the optimizer's update."""

    table: Path | None = None
    """The table along whose rows its first axis runs."""
    idle: Any = None
    """Its value, if known, in rows without a gradient."""
    even: bool = False
    """Whether it is the same all along its first axis."""


def check_optimizer(
    optimizer: optax.GradientTransformation,
    update: Callable[[PyTree, PyTree, PyTree], PyTree],
    params: PyTree,
    tables: Mapping[Path, str],
    counts: dict[Path, int],
    chunks: dict[Path, int],
) -> tuple[list[Path | None], bool]:
    """The table whose rows each leaf of the state has, and whether rows may go in `chunks`.

    Raises unless `update(grads, params, opt_state)` on `counts` rows of each table gives what it
    would give for those rows of the whole table.
    """
    leaves = by_path(jax.eval_shape(lambda: params))

    def resized(counts: Mapping[Path, int]) -> PyTree:
        # A length unlike the table's own, or the axes that follow it would not show.
        lengths = {p: n + 1 if n == len(leaves[p]) else n for p, n in counts.items()}
        shapes = {p: (n, *leaves[p].shape[1:]) for p, n in lengths.items()}
        return from_paths(params, leaves | {p: leaves[p].update(shape=shapes[p]) for p in shapes})

    whole = jax.eval_shape(optimizer.init, resized({}))
    owners: list[Path | None] = [None] * len(jax.tree.leaves(whole))
    for path, name in tables.items():
        part = jax.eval_shape(optimizer.init, resized({path: counts[path]}))
        if jax.tree.structure(part) != jax.tree.structure(whole):
            _refuse(name, "the optimizer chooses by the table's size; label it by its path")
        for i, (a, b) in enumerate(zip(*map(jax.tree.leaves, (whole, part)), strict=True)):
            if a.shape != b.shape:
                if a.shape[:1] != leaves[path].shape[:1] or a.shape[1:] != b.shape[1:]:
                    _refuse(name, f"{type(_holder(whole, a)).__name__} is not row by row")
                owners[i] = path
        for node in states_of(whole, _DEFERRING):
            if _owns(node, whole, owners, path):
                advice = "(to add up batches, use accumulate)"
                _refuse(name, f"{type(node).__name__} holds gradients back {advice}")
        for node in states_of(whole, optax.contrib.SAMState):
            # Its opaque form needs the loss's gradient at other parameters, whichever it moves.
            if node.cache is None or _owns(node, whole, owners, path):
                _refuse(name, _SAM)
        for node in states_of(whole, _LINE_SEARCHES):
            _refuse(name, f"{type(node).__name__} evaluates the loss on the whole table")

    def trace(params: PyTree) -> Any:
        return jax.make_jaxpr(update)(params, params, jax.eval_shape(optimizer.init, params))

    kinds = [_Kind(path, 0) if path in tables else _Kind() for path in leaves]
    kinds += [_Kind(kind.table) for kind in kinds] + [_Kind(path) for path in owners]
    full = trace(resized({}))
    rows = _Rows(tables)
    rows.run(full, kinds)
    if difference := _first_difference(full, trace(resized(counts))):
        reason = "the optimizer depends on the number of rows"
        _refuse("', '".join(tables.values()), reason, difference[0])
    if rows.takes_norms or full.effects or not chunks:
        return owners, False
    return owners, not _first_difference(full, trace(resized(counts | chunks)))


def _first_difference(*jaxprs: Any) -> tuple[Any, ...] | None:
    """The line of `_lines` at which two traces part, if they do."""
    pairs = itertools.zip_longest(*map(_lines, jaxprs))
    return next((a or b for a, b in pairs if not a or not b or a[1:] != b[1:]), None)


def _lines(jaxpr: Any, outer: Any = None) -> Iterator[tuple[Any, ...]]:
    """The operations, their constants and their wiring, without shapes. Each has its equation."""
    jaxpr = open_jaxpr(jaxpr)
    made = [v for eqn in jaxpr.eqns for v in eqn.outvars]
    numbers = {v: i for i, v in enumerate([*jaxpr.constvars, *jaxpr.invars, *made])}

    def named(atoms: Any) -> list[Any]:
        return [repr(v.val) if isinstance(v, core.Literal) else numbers[v] for v in atoms]

    for eqn in jaxpr.eqns:
        yield outer or eqn, eqn.primitive, named(eqn.invars)
        for inner in primitives.inner_jaxprs(eqn):
            yield from _lines(inner, outer or eqn)
    yield outer, named(jaxpr.outvars)


def _owns(node: PyTree, state: PyTree, owners: list[Path | None], table: Path) -> bool:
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


def _refuse(table: str, reason: str, eqn: core.JaxprEqn | None = None) -> NoReturn:
    where = f", at\n{source_info_util.summarize(eqn.source_info, 3)}\n" if eqn else ". "
    raise ValueError(
        f"the sparse table '{table}' cannot be updated row by row: {reason}{where}"
        "LAMB, LARS and Adafactor, for instance, need the whole table. Give it an optimizer such "
        "as SGD, Adagrad or Adam with optax.multi_transform, or leave it out of sparse."
    )


class _Rows(Analysis[_Kind]):
    """An analysis that refuses what mixes a table's rows, except a reduction of the gradient."""

    def __init__(self, tables: Mapping[Path, str]) -> None:
        self.tables, self.takes_norms = tables, False
        self._outermost: core.JaxprEqn | None = None
        """The outermost equation that is being read.

        Errors name its line, since JAX keeps inner traces with those of an earlier call.
        """

    def constant(self, value: Any) -> _Kind:
        known = not isinstance(value, jax.core.Tracer) and np.ndim(value) == 0
        return _Kind(idle=value if known else None)

    def join(self, a: _Kind, b: _Kind) -> _Kind:
        return _either([a, b])

    def chosen_by(self, condition: _Kind, value: _Kind) -> _Kind:
        return value

    def equation(self, eqn: core.JaxprEqn, args: list[_Kind]) -> list[_Kind]:
        before, self._outermost = self._outermost, self._outermost or eqn
        is_loop = eqn.primitive in (lax.scan_p, lax.while_p)  # It may run over the rows.
        results = self.operation(eqn, args) if is_loop else super().equation(eqn, args)
        self._outermost = before
        return results

    def operation(self, eqn: core.JaxprEqn, args: list[_Kind]) -> list[_Kind]:
        read = [arg.table for arg in args if arg.table is not None]
        kind = _with_rows(eqn, args) if read else _without_rows(eqn, args)
        if kind is None:
            reason = f"the optimizer mixes rows or treats them by position, in {eqn.primitive}"
            advice = "(a norm over rows must be a sum over the bare gradient)"
            _refuse(self.tables[read[0]], f"{reason} {advice}", self._outermost)
        self.takes_norms |= kind.table is None and bool(read)
        return [kind] * len(eqn.outvars)


def _either(kinds: Any) -> _Kind:
    table = next((kind.table for kind in kinds if kind.table is not None), None)
    same = all(kind.idle is not None and kind.idle == kinds[0].idle for kind in kinds)
    return _Kind(table, kinds[0].idle if same else None, all(kind.even for kind in kinds))


def _is_even(kind: _Kind, atom: Any) -> bool:
    return kind.even or shape_of(atom)[:1] in ((), (1,))


def _without_rows(eqn: core.JaxprEqn, args: list[_Kind]) -> _Kind:
    even = all(map(_is_even, args, eqn.invars))
    if has(eqn, Trait.ELEMENTWISE):
        return _Kind(None, _idle(eqn, args), even)
    if eqn.primitive is lax.broadcast_in_dim_p:
        return args[0]._replace(even=even or 0 not in eqn.params["broadcast_dimensions"])
    return _Kind()


def _with_rows(eqn: core.JaxprEqn, args: list[_Kind]) -> _Kind | None:
    """The kind of the results, or None if rows with a gradient depend on rows without."""
    table, *others = {arg.table for arg in args} - {None}
    splits = [None if arg.table is None else Split(0) for arg in args]
    # Any subset of the rows must do, as if each row were a shard.
    length = next(shape_of(v)[0] for v, split in zip(eqn.invars, splits, strict=True) if split)
    strategy = by_labels(eqn, splits, length)
    if others or not strategy:
        return None
    for kind, atom, given, wanted in zip(args, eqn.invars, splits, strategy.operands, strict=True):
        if given != wanted and (given or wanted != Split(0) or not _is_even(kind, atom)):
            return None
    if strategy.op:
        with jax.core.eval_context():
            nothing = neutral(strategy.op, dtype_of(eqn.invars[0])).item()
        return _Kind() if has(eqn, Trait.REDUCES) and args[0].idle == nothing else None
    if any(split != Split(0) for split in strategy.results):
        return None
    if has(eqn, Trait.ELEMENTWISE):
        return _Kind(table, _idle(eqn, args))
    stays = has(eqn, Trait.REARRANGES) or (eqn.primitive is lax.reduce_sum_p and args[0].idle == 0)
    return _Kind(table, args[0].idle if stays else None)


def _idle(eqn: core.JaxprEqn, args: list[_Kind]) -> Any:
    primitive, values = eqn.primitive, [arg.idle for arg in args]
    if (primitive is lax.mul_p and 0 in values) or (primitive is lax.div_p and values[0] == 0):
        return 0
    if primitive is lax.select_n_p:
        return _either(args[1:]).idle
    if any(value is None for value in values):
        return None
    with jax.core.eval_context():
        scalars = [np.asarray(x, dtype_of(v)) for x, v in zip(values, eqn.invars, strict=True)]
        return np.asarray(eqn.primitive.bind(*scalars, **eqn.params)).item()
