"""Whether a run may add to a directory's checkpoints, and which of them it may remove."""

from typing import Any

from dpjax._checkpoints import format as contents
from dpjax._checkpoints.directory import Directory
from dpjax._checkpoints.format import Manifest
from dpjax._core.trees import differences, listing

_in_this_process: set[tuple[str, int]] = set()
"""The checkpoints that any `Checkpoints` has restored or written, by directory and step."""


def _own_leaves(manifest: Manifest) -> dict[str, Any]:
    """Without the reducers' state, which a restore on another number of devices changes."""
    return {k: x for k, x in manifest["leaves"].items() if not k.startswith("compression/")}


class Ownership:
    """What one `Checkpoints` has restored and written."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._steps: set[int] = set()
        self._models: list[dict[str, str]] = []
        self._since = 0

    def add(self, step: int, manifest: Manifest) -> None:
        self._steps.add(step)
        self._since = manifest.get("since", 0)
        _in_this_process.add((str(self._directory), step))
        if (model := contents.saved_types(manifest, "params")) not in self._models:
            self._models.append(model)

    def is_ours(self, step: int, manifest: Manifest) -> bool:
        """What came before one of ours, and holds the same model, is this run's past."""
        is_past = self._since <= step < max(self._steps, default=0)
        is_alike = contents.saved_types(manifest, "params") in self._models
        return step in self._steps or (is_past and is_alike)

    def since(self) -> int | None:
        """Where this run's checkpoints begin. None if it has not come from the newest one."""
        if (newest := max(self._directory.steps(), default=None)) is None:
            return 0
        if newest in self._steps:
            return self._since
        if (str(self._directory), newest) in _in_this_process:
            return self._directory.manifest(newest).get("since", 0)
        return None

    def repeats(self, step: int, manifest: Manifest) -> bool:
        """Whether the directory has this very state. Raises if it may not be saved there."""
        directory = self._directory
        if (latest := max(directory.numbers(), default=-1)) >= step:
            if latest == step and _own_leaves(directory.manifest(step)) == _own_leaves(manifest):
                return True
            raise ValueError(
                f"{directory} already holds step {latest}, and this is another state, at step "
                f"{step}. To resume, call restore first. To start afresh or to branch off an "
                "earlier step, save in a new directory."
            )
        newest = max(directory.steps(), default=None)
        if newest is None or newest in self._steps:
            return False
        is_known = (str(directory), newest) in _in_this_process
        sides = (_identity(x, is_known) for x in (directory.manifest(newest), manifest))
        if wrong := differences(*sides):
            lines = [f"{name}: {was} there, {now} here" for name, was, now in wrong]
            raise ValueError(
                f"{directory} holds step {newest} of another run, which saving would remove:"
                f"{listing(lines)}Use a new directory. To resume that run, call restore first."
            )
        return False


def _identity(manifest: Manifest, may_have_changed_optimizer: bool) -> dict[str, str]:
    kinds = {name: kind for name, (kind, _) in _own_leaves(manifest).items()}
    kinds = contents.saved_types(manifest, "params") if may_have_changed_optimizer else kinds
    return kinds | {"the seed": f"checksum {manifest['leaves']['key'][1]}"}
