"""The user's promise that a function treats each row by itself."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from dpjax._core.trees import PyTree
from dpjax._jaxpr import primitives
from dpjax._jaxpr.atoms import rank_of, shape_of
from dpjax._jaxpr.axes import AxisLabels, Labels, growing, only
from dpjax._jaxpr.control_flow import Dependence
from dpjax._jaxpr.interpret import replaying
from dpjax._jaxpr.primitives import Trait, has

_MARK = "dpjax_rowwise_"
"""The start of the name of the `jit` that stands for the promise in a trace.

A name is all that a trace can carry. It ends in the number of arguments that have rows, and the
number of rows of the first. The promise counts only if all traces agree on the rest.
"""


def rowwise(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`fn`, with the promise that no row's result depends on another row.

    Nor may it depend on the number of rows, or on the row's place among them. Each device may then
    run it on its own rows. Use it where dpjax cannot see that for itself: around a kernel or a
    callback, or where tokens are sorted and sorted back. dpjax takes your word for it, and
    `dpjax.testing.assert_matches_single_device` checks it. Outside dpjax the result gives what `fn`
    gives. Like `jax.vmap`, it needs a function that changes no variables.

    Args:
        fn: Any function of arrays. It may close over parameters.
        in_axes: The axis that holds the rows, for all positional arguments or as a pytree prefix
            of them. None marks an argument without rows. Keyword arguments have none.
        out_axes: The same for the results.

    Example:
        >>> def double(x):
        ...     return jax.pure_callback(lambda x: 2 * x, jax.typeof(x), x)
        >>> loss_fn = lambda w, x: (w * dpjax.rowwise(double)(x)).mean()
        >>> float(dpjax.value_and_grad(loss_fn)(1.0, np.arange(5.0))[1])
        4.0
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}. Pass a function.")
    return declared(fn, tuple(in_axes) if isinstance(in_axes, list) else in_axes, out_axes, "")


def declared(fn: Callable[..., Any], in_axes: Any, out_axes: Any, tag: str) -> Callable[..., Any]:
    """`rowwise`, with a promise that counts only if all traces have the same `tag`."""

    @functools.wraps(fn, updated=())
    def promised(*args: Any, **kwargs: Any) -> PyTree:
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args)):
            return fn(*args, **kwargs)
        leaves, structure = jax.tree.flatten(args)
        axes = _row_axes("in_axes", in_axes, args)

        def on_first_axes(rows: dict[int, jax.Array]) -> PyTree:
            own = [
                jnp.moveaxis(rows[i], 0, axes[i]) if i in rows else x for i, x in enumerate(leaves)
            ]
            results = fn(*structure.unflatten(own), **kwargs)
            return _moved(results, lambda x, axis: jnp.moveaxis(x, axis, 0))

        def _moved(results: PyTree, move: Callable[[Any, int], jax.Array]) -> PyTree:
            values, tree = jax.tree.flatten(results)
            own = _row_axes("out_axes", out_axes, results)
            return tree.unflatten(move(x, own[i]) if i in own else x for i, x in enumerate(values))

        # Rows cross the `jit` along the first axis, so its name need not say where.
        rows = {i: jnp.moveaxis(jnp.asarray(leaves[i]), axis, 0) for i, axis in axes.items()}
        jaxpr, shapes = jax.make_jaxpr(on_first_axes, return_shape=True)(rows)
        # A `grad` inside the loss makes a call of the same name that sums the cotangents of the
        # other inputs over the rows. Those would pass for rows if they grew with the batch.
        others = zlib.crc32(str([jnp.shape(x) for x in closure_of(jaxpr)]).encode())
        marked = replaying(jaxpr, shapes)
        marked.__name__ = f"{_MARK}{tag}_{others:x}_{len(rows)}_{next(map(len, rows.values()), 0)}"
        return _moved(jax.jit(marked)(rows), lambda x, axis: jnp.moveaxis(x, 0, axis))

    return promised


def closure_of(jaxpr: Any) -> list[Any]:
    """The traced values that a function has closed over."""
    return [x for x in jaxpr.consts if isinstance(x, jax.core.Tracer)]


def _row_axes(name: str, prefix: Any, tree: PyTree) -> dict[int, int]:
    """The axis of each leaf that has rows, by the leaf's number."""
    marked = jax.tree.map(lambda x: ... if x is None else x, prefix, is_leaf=lambda x: x is None)
    try:
        axes = jax.tree.leaves(jax.tree.broadcast(marked, tree))
    except ValueError as error:
        raise ValueError(
            f"rowwise has {name}={prefix!r}, which does not fit {jax.tree.structure(tree)}. Pass "
            "one axis for all, or an axis or None for each."
        ) from error
    found = {i: axis for i, axis in enumerate(axes) if axis is not ...}
    for i, x in enumerate(jax.tree.leaves(tree)):
        shape = getattr(x, "shape", ())
        if i in found and not (isinstance(found[i], int) and -len(shape) <= found[i] < len(shape)):
            raise ValueError(
                f"rowwise has {name}={prefix!r}, and a value of shape {shape} has no axis "
                f"{found[i]!r}. Mark what has no rows with None."
            )
    return found


def declared_operands(eqn: core.JaxprEqn) -> int | None:
    """For a call of `rowwise`, how many of the last operands have rows."""
    name = eqn.params.get("name", "") if has(eqn, Trait.PLAIN_CALL) else ""
    return int(name.split("_")[-2]) if name.startswith(_MARK) else None


def is_opaque_call(eqn: core.JaxprEqn) -> bool:
    """Whether the analysis knows this call by its name, so that it must not be inlined."""
    return declared_operands(eqn) is not None or eqn.params.get("name") == primitives.EQUINOX_CHECK


def declared_labels(eqns: Sequence[core.JaxprEqn]) -> AxisLabels | None:
    """The axis labels of a call of `rowwise`, which is given as it is in each trace."""
    eqn, names = eqns[0], {own.params["name"] for own in eqns}
    if len({name.rpartition("_")[0] for name in names}) > 1:
        return None
    # A draw for each row depends on the row's place in the batch, whatever was promised.
    if len(set(map(_draw_shapes, eqns))) > 1:
        return None
    first = len(eqn.invars) - (declared_operands(eqn) or 0)
    has_rows = [int(i >= first) for i in range(len(eqn.invars))]
    from_rows = Dependence().run(primitives.callee(eqn), has_rows)
    is_about_the_batch = len(names) > 1  # The promised axis grows with the number of rows.

    def labels(own: int, *atoms: Any) -> Labels:
        """One value's labels. A `vmap` around the call may have put its axis before the rows."""
        axes = growing(tuple(map(shape_of, atoms))) if is_about_the_batch else []
        return only(min(axes, default=0) if own else None, atoms[0])

    return AxisLabels(
        list(map(labels, has_rows, *(own.invars for own in eqns))),
        list(map(labels, from_rows, *(own.outvars for own in eqns))),
        shared=tuple(i for i, own in enumerate(from_rows) if not own),
    )


def _draw_shapes(eqn: core.JaxprEqn) -> frozenset[tuple[int, ...]]:
    """The shapes that the random operations inside make from one key."""
    draws = (own for own in primitives.with_nested(eqn) if has(own, Trait.DRAWS))
    return frozenset(shape_of(own.outvars[0])[rank_of(own.invars[0]) :] for own in draws)
