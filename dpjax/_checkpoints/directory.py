"""A run's directory: listing, choosing and removing its checkpoints. Nothing here is collective."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from etils import epath

from dpjax._checkpoints import format as contents
from dpjax._checkpoints import frozen, retention
from dpjax._checkpoints.format import Manifest, run_of
from dpjax._checkpoints.location import is_bucket, names_in
from dpjax._checkpoints.retention import Manifests
from dpjax._checkpoints.retries import ABSENT, patiently

_STEP = re.compile("0|[1-9][0-9]*")
_SET_ASIDE = re.compile(r"[0-9]+\.damaged(-[0-9]+)?")
_MANIFEST = "manifest/metadata"
_ORBAX_FILE = "_CHECKPOINT_METADATA"
# Orbax finishes a checkpoint by dropping this suffix, or in a bucket by adding this file.
_UNFINISHED, _COMMITTED = ".orbax-checkpoint-tmp", "commit_success.txt"


class Damaged(ValueError):
    """The error for a checkpoint that cannot be read, or does not hold what was written."""

    def __init__(self, summary: str) -> None:
        advice = "To take the one before, move it away or give restore skip_damaged=True."
        super().__init__(f"{summary}. {advice}")
        self.summary = summary


class Directory:
    def __init__(self, path: epath.Path) -> None:
        if path.exists() and not path.is_dir():
            raise ValueError(f"{path} is a file. Pass a directory.")
        if (path / _MANIFEST).exists():
            raise ValueError(
                f"{path} is one checkpoint. Pass the directory above it, and choose with step=."
            )
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def folder(self, step: int) -> epath.Path:
        return self.path / str(step)

    def frozen_folder(self, name: str) -> epath.Path:
        return self.path / "frozen" / name

    def _folders(self) -> dict[int, set[str]]:
        """What each finished folder that is named like a checkpoint holds."""
        numbers = sorted(int(name) for name in names_in(self.path) if _STEP.fullmatch(name))
        found = {step: set(names_in(self.folder(step))) for step in numbers}
        return {k: x for k, x in found.items() if _COMMITTED in x or not is_bucket(self.path)}

    def numbers(self) -> list[int]:
        """The checkpoints' steps, damaged ones too. A folder with other things is the user's."""
        folders = self._folders()
        found = [step for step, names in folders.items() if names & {"manifest", _ORBAX_FILE}]
        # A run of which only empty folders are left must not begin afresh without a word.
        return found or [k for k, names in folders.items() if not names and self.folder(k).is_dir()]

    def steps(self) -> list[int]:
        """The steps of the checkpoints that dpjax has written."""
        return [step for step, names in self._folders().items() if "manifest" in names]

    def is_in_the_way(self, step: int) -> bool:
        return step in self._folders()

    def damaged(self, step: int | str, why: str) -> Damaged:
        folder = self.path / str(step)
        return Damaged(f"the checkpoint {folder} is damaged or not dpjax's ({why})")

    def manifest(self, step: int | str) -> Manifest:
        file = self.path / str(step) / _MANIFEST
        try:
            found = json.loads(patiently(file, file.read_text))
        except (*ABSENT, ValueError) as error:
            raise self.damaged(step, f"{type(error).__name__}: {error}") from error
        if not isinstance(found, dict) or not isinstance(found.get("format"), int):
            raise self.damaged(step, "its manifest has no format")
        if not 1 <= found["format"] <= contents.FORMAT:
            raise ValueError(
                f"the checkpoint {self.path / str(step)} has format {found['format']}, "
                f"and this dpjax reads formats 1 to {contents.FORMAT}. Upgrade dpjax."
            )
        if not isinstance(found.get("leaves"), dict):
            raise self.damaged(step, "its manifest lists no leaves")
        return found

    def manifests(self) -> Manifests:
        """The manifests that can be read, by step, oldest first."""
        found = {}
        for step in self.steps():
            with contextlib.suppress(ValueError):
                found[step] = self.manifest(step)
        return found

    def newest(self) -> tuple[int, Manifest] | None:
        """The step and manifest of the newest checkpoint whose manifest can be read."""
        for step in reversed(self.steps()):
            with contextlib.suppress(Damaged):
                return step, self.manifest(step)
        return None

    def replace_manifest(self, step: int, manifest: Manifest) -> None:
        target = self.folder(step) / _MANIFEST
        (draft := target.with_suffix(".new")).write_text(json.dumps(manifest))
        draft.replace(target)

    def choices(self, step: Any, best: str | None) -> list[int]:
        """The checkpoint that `step` names, and then the ones to fall back on."""
        numbers = self.numbers()
        if step is None:
            return numbers[::-1]
        if step == "best":
            manifests = self.manifests()
            own = _of_run(manifests, run_of(manifests[max(manifests)])) if manifests else {}
            since = max(manifests.keys() - own.keys(), default=-1)
            # One whose score cannot be read may be the best, so it must not be passed in silence.
            ranked = [x for x in self.steps() if x not in manifests and x > since]
            ranked += retention.ranked(own, best)
            if not ranked:
                raise ValueError(
                    f"{self} has no best checkpoint. Open it with best='min' or best='max', and "
                    "pass a score to save."
                )
            return ranked
        if step not in numbers:
            held = f"Its steps are {numbers}" if numbers else "It holds no checkpoint"
            raise ValueError(f"{self} has no step {step}. {held}.")
        return [number for number in numbers[::-1] if number <= step]

    def set_aside(self, step: int) -> str:
        """Renames a damaged checkpoint and returns its path.

        Another program's folder stays where it is.
        """
        names = set(names_in(self.folder(step)))
        if not ("manifest" in names or names >= {"state", _ORBAX_FILE}):
            return str(self.folder(step))
        suffixes = (f"-{number}" if number > 1 else "" for number in itertools.count(1))
        targets = (self.path / f"{step}.damaged{suffix}" for suffix in suffixes)
        self.folder(step).rename(target := next(x for x in targets if not x.exists()))
        return str(target)

    def expired(self, run: str, notes: dict[str, Any]) -> Manifests:
        """The checkpoints of `run` that its policy has retired."""
        if notes.get("keep", 0) is None:
            return {}
        own = _of_run(self.manifests(), run)
        return {step: own[step] for step in retention.expired(own, notes)}

    def tidy(self, expired: Manifests) -> None:
        """Removes expired checkpoints, unfinished saves and unused frozen folders.

        It runs between saves, under the lease, so what is unfinished is left from a crash.
        """
        for step in expired:
            _remove(self.folder(step))
        left = _unfinished(self.path / "frozen", frozen.own_names(self.path))
        for folder in [*_unfinished(self.path, _STEP), *left]:
            with contextlib.suppress(OSError):
                folder.rmtree()
        unused = frozen.removable(self.path, expired.values())
        holders: list[Any] = [*self.steps(), *filter(_SET_ASIDE.fullmatch, names_in(self.path))]
        with contextlib.suppress(ValueError):  # A manifest that cannot be read may need any.
            while unused and holders:
                unused -= {frozen.name_in(self.manifest(holders.pop()))}
            for name in unused:
                _remove(self.frozen_folder(name))

    def has_frozen(self, name: str) -> bool:
        """Whether the frozen folder `name` is whole, and a checkpoint uses it.

        A folder that no checkpoint uses is not trusted: it may be why those were moved away.
        """
        manifests = (self.manifest(step) for step in reversed(self.steps()))
        with contextlib.suppress(ValueError):
            return frozen.is_whole(self.frozen_folder(name)) and name in map(
                frozen.name_in, manifests
            )
        return False


def draft_of(folder: epath.Path, attempt: str) -> epath.Path:
    """Where one attempt writes what is then renamed to `folder`."""
    return folder.with_name(f"{folder.name}{_UNFINISHED}-{attempt}")


def _of_run(manifests: Manifests, run: str) -> Manifests:
    return {step: x for step, x in manifests.items() if run_of(x) == run}


def _is_finished(folder: epath.Path) -> bool:
    return not is_bucket(folder) or _COMMITTED in names_in(folder)


def _unfinished(path: epath.Path, pattern: re.Pattern[str]) -> Iterator[epath.Path]:
    for name in names_in(path):
        if pattern.fullmatch(name.partition(_UNFINISHED)[0]):
            is_begun = not _is_finished(path / name) and (path / name / "state").exists()
            if is_begun or _UNFINISHED in name:
                yield path / name


def _remove(folder: epath.Path) -> None:
    """Deletes a folder.

    It is marked as unfinished first, so that a kill leaves no half-deleted checkpoint.
    """
    if is_bucket(folder):
        (folder / _COMMITTED).unlink()
    else:
        folder.rename(folder := folder.with_suffix(_UNFINISHED))
    with contextlib.suppress(OSError):
        folder.rmtree()
