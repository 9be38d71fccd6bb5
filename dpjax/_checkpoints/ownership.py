"""Which run a save belongs to, and whether the directory may take it.

Each manifest names its *run*, and a run removes only its own checkpoints. A save continues the run
of the directory's newest checkpoint if its state is known to come from there. Otherwise it begins
another.
"""

import uuid
from collections.abc import Collection
from typing import Any

from dpjax._checkpoints import format as contents
from dpjax._checkpoints.directory import Directory
from dpjax._checkpoints.format import Manifest, run_of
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


def continues(
    directory: Directory,
    newest: tuple[int, Manifest],
    own_steps: Collection[int],
    origin: Origin,
    step: int,
) -> bool:
    """Whether a state at `step` descends from the newest checkpoint.

    `own_steps` are those that this `Checkpoints` has saved or restored.
    """
    number, manifest = newest
    if origin.restored_from == (str(directory), number):
        return True
    if origin.lineage is not None and origin.lineage == manifest.get("lineage"):
        return True
    return number in own_steps and not is_from_scratch(origin, step)


def is_from_scratch(origin: Origin, step: int) -> bool:
    """Whether all of the state's steps were made since its `init`."""
    return origin.lineage is not None and origin.restored_from is None and origin.steps == step > 0


def run_after(
    directory: Directory,
    newest: tuple[int, Manifest] | None,
    is_continued: bool,
    manifest: Manifest,
) -> str:
    """The run of a new checkpoint. Raises if it would hide another model's from `restore`."""
    if newest is not None and is_continued:
        return run_of(newest[1])
    if newest is not None and (wrong := differences(_identity(newest[1]), _identity(manifest))):
        lines = [f"{name}: {was} there, {now} here" for name, was, now in wrong]
        raise ValueError(
            f"{directory} holds step {newest[0]} of another run:{listing(lines)}Use a new "
            "directory. To resume that run, call restore first."
        )
    return uuid.uuid4().hex


def _own_leaves(manifest: Manifest) -> dict[str, Any]:
    """Without the reducers' state, which a restore on another number of devices changes."""
    return {k: x for k, x in manifest["leaves"].items() if not k.startswith("compression/")}


def _identity(manifest: Manifest) -> dict[str, str]:
    kinds = {name: kind for name, (kind, _) in _own_leaves(manifest).items()}
    if contents.is_train_state(manifest):
        kinds["the seed"] = f"checksum {manifest['leaves']['key'][1]}"
    return kinds
