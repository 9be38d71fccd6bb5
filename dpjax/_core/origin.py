"""What checkpoints need to know about a state, and its arrays do not show."""

import dataclasses
import uuid
from collections.abc import Mapping
from typing import Any

import jax

from dpjax._core.trees import Path


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Layout:
    """How `init` laid a state out.

    It is static data of the state's pytree, so `jit` and `jax.eval_shape` hand it on. All layouts
    compare equal, so that `jax.tree.map` still takes the states of two different steps together.

    Attributes:
        shardings: Each leaf's sharding, which `jax.eval_shape` drops from the leaves themselves.
        frozen: The paths of the parameters that are not trained.
        options: The options that say what is sharded, whether the user or dpjax chose them.
        is_traced: Whether it comes straight from a traced `init`, as under `jax.eval_shape`.
    """

    shardings: Mapping[Path, Any] = dataclasses.field(default_factory=dict)
    frozen: frozenset[Path] = frozenset()
    options: Any = None
    is_traced: bool = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "Layout"

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, ({}, self.frozen, self.options)  # Devices cannot be pickled.


@dataclasses.dataclass(frozen=True, repr=False)
class Origin:
    """Where a state came from. It is a pytree without leaves.

    `init`, `restore` and each step set it. A state that has been through `jax.tree.map` or the
    user's own `jit` has only the layout left, since a compiled program cannot return host values.

    Attributes:
        layout: See `Layout`.
        lineage: A random name that `init` gives, and that all states made from that one share. It
            differs by process, and only process 0's is saved.
        branch: Another one, from the first step after `init` or `restore`. It tells apart two runs
            that began with one state.
        restored_from: The directory and step of the checkpoint that the state descends from.
        steps: The number of steps since `init` or `restore`.
        row_counts: The sizes that the step pads plain arrays to. A resumed run that padded them
            otherwise would round otherwise.
    """

    layout: Layout = dataclasses.field(default_factory=Layout)
    lineage: str | None = None
    branch: str | None = None
    restored_from: tuple[str, int] | None = None
    steps: int = 0
    row_counts: Any = None

    def __repr__(self) -> str:
        return "Origin"

    def settled(self) -> "Origin":
        """The origin once its state has left the trace of `init`."""
        return dataclasses.replace(self, layout=dataclasses.replace(self.layout, is_traced=False))

    def after_step(self, row_counts: Any) -> "Origin":
        branch = self.branch or (self.lineage and new_name())
        steps = self.steps + 1
        return Origin(self.layout, self.lineage, branch, self.restored_from, steps, row_counts)

    @property
    def is_just_restored(self) -> bool:
        return self.restored_from is not None and not self.steps


def new_name() -> str:
    return uuid.uuid4().hex


jax.tree_util.register_pytree_node(
    Origin, lambda origin: ((), origin.layout), lambda layout, _: Origin(layout)
)
