"""From what a user saves to a checkpoint's contents, and back: a `TrainState` or another pytree."""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from dpjax._checkpoints import data_position, host_leaves, loading, saving
from dpjax._checkpoints import format as contents
from dpjax._checkpoints.directory import Directory
from dpjax._checkpoints.format import Manifest
from dpjax._core.checks import check_count
from dpjax._core.origin import Origin
from dpjax._core.state import TrainState
from dpjax._core.trees import PyTree, map_named
from dpjax._data.shard import RowCounts
from dpjax._execute.replicate import as_array, mesh_of, on_mesh, replicate
from dpjax._runtime.mesh import data_mesh, replicated


def own_step(state: PyTree) -> int | None:
    """The state's `step`, or None unless it has one that is a single integer."""
    step: Any = state.get("step") if isinstance(state, Mapping) else getattr(state, "step", None)
    try:
        return operator.index(step)
    except TypeError:
        return None


def step_to_save(state: PyTree, given: Any) -> int:
    own = own_step(state)
    if given is None and own is None:
        raise TypeError(
            f"state is a {type(state).__name__} without a step. Pass its number, as in "
            "save(state, step=10)."
        )
    step: Any = own if given is None else given
    if not hasattr(step, "__index__"):
        raise TypeError(f"step={given!r} is not valid. Pass an integer.")
    step = check_count("step", step if isinstance(step, int) else operator.index(step), 0)
    if isinstance(state, TrainState) and step != own:
        raise ValueError(f"step={step}, and the state is at step {own}. Leave out step=.")
    return step


def _without_position(state: TrainState) -> TrainState:
    """`state` without its position.

    The position is in the manifest, so that a state may have one and a checkpoint none.
    """
    return dataclasses.replace(state, position=None)


def types(state: PyTree) -> dict[str, str]:
    if isinstance(state, TrainState):
        state = _without_position(state)
    else:
        state = host_leaves.as_words(state, host_leaves.wide_dtypes(state))
    if not (found := contents.types(contents.flatten(map_named(as_array, state, "state")))):
        raise ValueError("the state holds no arrays. Pass a pytree of them.")
    return found


def _on_its_mesh(state: TrainState) -> TrainState:
    return on_mesh(mesh_of(state), keep_split=True, state=_without_position(state))["state"]


def snapshot(state: PyTree) -> saving.Snapshot:
    if isinstance(state, TrainState):
        result = saving.snapshot(_on_its_mesh(state))
        if state.position is not None:
            result.manifest["position"] = np.asarray(state.position).tolist()
        sizes = [[types, sorted(used)] for types, used in (state.origin.row_counts or {}).items()]
        result.manifest["feeding"] = {"devices": mesh_of(state).size, "sizes": sizes}
        return result
    wide = host_leaves.wide_dtypes(state)
    not_finite = host_leaves.not_finite(state, wide)
    state = host_leaves.as_words(state, wide)
    # An array on a mesh of the user's is saved from where it is.
    local = jax.tree.map(lambda x: None if host_leaves.is_global(x) else x, state)
    placed = iter(jax.tree.leaves(on_mesh(data_mesh(None), state=local)))
    result = saving.snapshot(
        jax.tree.map(lambda x: x if host_leaves.is_global(x) else next(placed), state)
    )
    not_finite += result.manifest.get("not_finite", [])
    result.manifest.update({k: x for k, x in {"wide": wide, "not_finite": not_finite}.items() if x})
    return result


def marked_as_restored(
    tree: PyTree, manifest: Manifest, lineage: str, source: tuple[str, int]
) -> PyTree:
    """`tree` with a new origin in each `TrainState`, so that its first step checks the data."""

    def one(node: Any) -> Any:
        if not isinstance(node, TrainState):
            return node
        row_counts = _row_counts(manifest, node)
        origin = Origin(node.origin.layout, lineage, restored_from=source, row_counts=row_counts)
        return dataclasses.replace(node, origin=origin)

    return jax.tree.map(one, tree, is_leaf=lambda node: isinstance(node, TrainState))


def _row_counts(manifest: Manifest, state: TrainState) -> RowCounts:
    """The sizes that the saved run padded plain arrays to, if it had as many devices as `state`."""
    feeding = manifest.get("feeding", {})
    pairs = feeding["sizes"] if feeding.get("devices") == mesh_of(state).size else []
    return {tuple(map(tuple, types)): set(used) for types, used in pairs}


class Target(NamedTuple):
    """What a restore needs of its argument, so that the argument itself can be freed."""

    like: PyTree
    reducers: PyTree = None
    """The reducers' first state, for a checkpoint that has none."""
    has_position: bool = False


def target_of(state: PyTree) -> Target:
    if not isinstance(state, TrainState):
        return Target(host_leaves.kinds(state))
    has_position, state = state.position is not None, _on_its_mesh(state)
    return Target(loading.shapes_of(state), state.compression, has_position)


def load(directory: Directory, step: int, manifest: Manifest, target: Target) -> PyTree:
    like = target.like
    if not isinstance(like, TrainState):
        shapes = host_leaves.shapes_as_saved(like, manifest, replicated(data_mesh(None)))
        loaded = loading.load_tree(directory, step, manifest, shapes)
        return host_leaves.as_given(loaded, like, manifest)
    state = loading.load_state(directory, step, manifest, like, target.reducers)
    if not target.has_position:
        return state
    words = np.array(data_position.saved_record(manifest, step), np.uint32)
    return dataclasses.replace(state, position=replicate(words, mesh_of(state)))
