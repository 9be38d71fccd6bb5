"""Values that belong to single rows, and taking them out of the trees that hold them.

The rest of a step adds metrics and model state over rows and devices. So these values are taken out
before it, leave a `Slot` behind, and are put back after it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from dpjax._core.trees import PyTree, listing, named_leaves

PER_ROW = "dpjax.PerRow"
"""The key under which per-row values travel among the metrics."""
Rows = dict[str, Any]
"""Per-row values by their names, such as `model_state['h'].values`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PerRow:
    """Values that stay with their rows, and are not averaged. It is a pytree.

    As a metric, the step returns `values` for the real rows of the whole batch, in order. In the
    model state, each row keeps its own value from step to step: `init` takes those of the whole
    batch, and the loss sees and returns those of its own rows.

    Attributes:
        values: An array, or a pytree of arrays, with one entry for each row along the first axis.

    Example:
        >>> def loss_fn(w, x, ctx):
        ...     total = ctx.model_state.values + x
        ...     return dpjax.Output(w * total, None, {"x": dpjax.PerRow(x)}, dpjax.PerRow(total))
        >>> init, step = dpjax.make_train_step(loss_fn, optax.sgd(0.1))
        >>> state, metrics = step(init(0.0, model_state=dpjax.PerRow(np.ones(3))), np.arange(3.0))
        >>> metrics["x"].tolist(), state.model_state.values.tolist()
        ([0.0, 1.0, 2.0], [1.0, 2.0, 3.0])
    """

    values: PyTree


def is_per_row(node: Any) -> bool:
    return isinstance(node, PerRow)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Slot:
    """Marks where a `PerRow` was taken out of a tree. It has no leaves."""

    structure: Any
    names: tuple[str, ...]


def take_out(tree: PyTree, root: str) -> tuple[PyTree, Rows]:
    rows: Rows = {}

    def one(keys: Any, node: Any) -> Any:
        if not is_per_row(node):
            return node
        own = named_leaves(node, root + jax.tree_util.keystr(keys))
        for name, x in own.items():
            if not getattr(x, "shape", None):
                raise ValueError(f"{name} is not an array with one value for each row.")
        rows.update(own)
        return Slot(jax.tree.structure(node.values), tuple(own))

    return jax.tree.map_with_path(one, tree, is_leaf=is_per_row), rows


def put_back(tree: PyTree, rows: Mapping[str, Any], bare: bool = False) -> PyTree:
    """The inverse of `take_out`. With `bare`, each `PerRow` is replaced by its values."""

    def one(node: Any) -> Any:
        if not isinstance(node, Slot):
            return node
        values = node.structure.unflatten(rows[name] for name in node.names)
        return values if bare else PerRow(values)

    return jax.tree.map(one, tree, is_leaf=lambda node: isinstance(node, Slot))


def with_rows_apart(metrics: dict[Any, Any], root: str, more: Rows | None = None) -> dict[Any, Any]:
    """`metrics` with their per-row values, and `more`, under the key `PER_ROW`."""
    metrics, rows = take_out(metrics, root)
    return metrics | {PER_ROW: rows | (more or {})} if rows or more else metrics


def without_rows(metrics: dict[Any, Any]) -> dict[Any, Any]:
    return {name: x for name, x in metrics.items() if name != PER_ROW}


def carried_rows(model_state: PyTree) -> int | None:
    """The number of rows that have a value of their own in a whole model state, if any do."""
    lengths = {name: x.shape[0] for name, x in take_out(model_state, "model_state")[1].items()}
    if len(set(lengths.values())) > 1 or 0 in lengths.values():
        lines = listing(f"{name}: {length} rows" for name, length in lengths.items())
        raise ValueError(
            f"the model state's PerRow values do not fit one batch:{lines}"
            "Give each one entry for every row of the whole batch, along its first axis."
        )
    return next(iter(lengths.values()), None)
