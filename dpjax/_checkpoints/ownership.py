"""Which run a save belongs to, and whether the directory may take it.

Each manifest names its *run*, and a run removes only its own checkpoints. A save continues the run
of the directory's newest checkpoint if its state is known to come from there. Otherwise it begins
another.
"""

from typing import Any

from dpjax._checkpoints import format as contents
from dpjax._checkpoints.directory import Directory
from dpjax._checkpoints.format import Manifest
from dpjax._core.origin import Origin
from dpjax._core.trees import differences, listing


def is_saved(directory: Directory, step: int, manifest: Manifest) -> bool:
    """Whether the directory has this very state. Raises if it has another, or a later one."""
    if (latest := max(directory.numbers(), default=-1)) >= step:
        if latest == step and _own_leaves(directory.manifest(step)) == _own_leaves(manifest):
            return True
        raise ValueError(
            f"{directory} already holds step {latest}, and this is another state, at step "
            f"{step}. To resume, call restore first. To start afresh or to branch off an "
            "earlier step, save in a new directory."
        )
    if directory.is_in_the_way(step):
        raise ValueError(
            f"{directory.folder(step)} exists and is no checkpoint. Move it, or save in a new "
            "directory."
        )
    return False


def descends(directory: Directory, newest: tuple[int, Manifest], origin: Origin) -> bool:
    """Whether a state's origin shows that it comes from the newest checkpoint."""
    number, manifest = newest
    if origin.restored_from == (str(directory), number):
        return True
    is_related = origin.lineage is not None and origin.lineage == manifest.get("lineage")
    return is_related and manifest.get("branch") in (None, origin.branch)


def may_descend(earlier: Manifest, manifest: Manifest, origin: Origin, step: int) -> bool:
    """Whether the state may descend from `earlier`, a checkpoint of the same `Checkpoints`.

    The state may have lost its origin in the user's `jit`, or have a new one with a new optimizer.
    """
    root = "params" if contents.saved_types(manifest, "params") else None
    is_same_model = contents.saved_types(earlier, root) == contents.saved_types(manifest, root)
    return is_same_model and not is_from_scratch(origin, step)


def is_from_scratch(origin: Origin, step: int) -> bool:
    """Whether all of the state's steps were made since its `init`."""
    return origin.lineage is not None and origin.restored_from is None and origin.steps == step > 0


def require_same_model(
    directory: Directory, newest: tuple[int, Manifest], manifest: Manifest
) -> None:
    """Raises if the newest checkpoint is of another model or seed.

    A new run's checkpoints would hide those of another model from `restore`.
    """
    if wrong := differences(_identity(newest[1]), _identity(manifest)):
        lines = [f"{name}: {was} there, {now} here" for name, was, now in wrong]
        raise ValueError(
            f"{directory} holds step {newest[0]} of another run:{listing(lines)}Use a new "
            "directory. To resume that run, call restore first."
        )


def _own_leaves(manifest: Manifest) -> dict[str, Any]:
    """The manifest's leaves without the reducers' state.

    A restore on another number of devices changes that.
    """
    return {k: x for k, x in manifest["leaves"].items() if not k.startswith("compression/")}


def _identity(manifest: Manifest) -> dict[str, str]:
    kinds = {name: kind for name, (kind, _) in _own_leaves(manifest).items()}
    if contents.is_train_state(manifest):
        kinds["the seed"] = f"checksum {manifest['leaves']['key'][1]}"
    return kinds
