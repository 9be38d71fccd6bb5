"""A run's directory: listing, choosing and removing its checkpoints. Nothing here is collective."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from etils import epath

from dpjax._checkpoints import format as contents
from dpjax._checkpoints.format import Manifest
from dpjax._checkpoints.location import is_bucket, names_in

_STEP = re.compile("0|[1-9][0-9]*")
_SET_ASIDE = re.compile(r"[0-9]+\.damaged(-[0-9]+)?")
_FROZEN = re.compile("[0-9a-f]{32}")
_MANIFEST = "manifest/metadata"
# Orbax finishes a checkpoint by dropping this suffix, or in a bucket by adding this file.
_UNFINISHED, _COMMITTED = ".orbax-checkpoint-tmp", "commit_success.txt"


class Damaged(ValueError):
    """A checkpoint cannot be read, or does not hold what was written."""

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

    def numbers(self) -> list[int]:
        """Of the finished folders that are named like a checkpoint, whatever they hold."""
        found = sorted(int(name) for name in names_in(self.path) if _STEP.fullmatch(name))
        return [step for step in found if _is_finished(self.folder(step))]

    def steps(self) -> list[int]:
        """A numbered folder without a manifest is somebody else's."""
        return [step for step in self.numbers() if (self.folder(step) / _MANIFEST).exists()]

    def damaged(self, step: int | str, why: str) -> Damaged:
        folder = self.path / str(step)
        return Damaged(f"the checkpoint {folder} is damaged or not dpjax's ({why})")

    def manifest(self, step: int | str) -> Manifest:
        try:
            found = json.loads((self.path / str(step) / _MANIFEST).read_text())
        except (OSError, ValueError) as error:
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

    def manifests(self) -> dict[int, Manifest]:
        """Those that can be read, oldest first."""
        found = {}
        for step in self.steps():
            with contextlib.suppress(ValueError):
                found[step] = self.manifest(step)
        return found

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
            since = manifests[max(manifests)].get("since", 0) if manifests else 0
            # One whose score cannot be read may be the best, so it must not be passed in silence.
            ranked = [x for x in self.steps() if x not in manifests and x >= since]
            ranked += [x for x in _ranked(manifests, best) if x >= since]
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
        suffixes = (f"-{number}" if number > 1 else "" for number in itertools.count(1))
        targets = (self.path / f"{step}.damaged{suffix}" for suffix in suffixes)
        self.folder(step).rename(target := next(x for x in targets if not x.exists()))
        return str(target)

    def expired(
        self, keep: int | None, best: str | None, is_ours: Callable[[int, Manifest], bool]
    ) -> list[int]:
        if keep is None:
            return []
        ours = {step: x for step, x in self.manifests().items() if is_ours(step, x)}
        return [step for step in list(ours)[:-keep] if step not in _ranked(ours, best)[:1]]

    def tidy(self, expired: list[int]) -> None:
        """Runs between saves, so what is unfinished is left from a crash."""
        for step in expired:
            _remove(self.folder(step))
        for folder in [*_unfinished(self.path, _STEP), *_unfinished(self.path / "frozen", _FROZEN)]:
            with contextlib.suppress(OSError):
                folder.rmtree()
        unused = set(filter(_FROZEN.fullmatch, names_in(self.path / "frozen")))
        holders: list[Any] = [*self.steps(), *filter(_SET_ASIDE.fullmatch, names_in(self.path))]
        with contextlib.suppress(ValueError):  # A manifest that cannot be read may need any.
            while unused and holders:
                unused -= {_frozen_name(self.manifest(holders.pop()))}
            for name in unused:
                _remove(self.frozen_folder(name))

    def has_frozen(self, name: str) -> bool:
        """A folder that no checkpoint uses is not trusted: it may be why those were moved away."""
        manifests = (self.manifest(step) for step in reversed(self.steps()))
        with contextlib.suppress(ValueError):
            return self.frozen_folder(name).exists() and name in map(_frozen_name, manifests)
        return False


def _frozen_name(manifest: Manifest) -> str | None:
    return manifest.get("frozen", {}).get("folder")


def _ranked(manifests: dict[int, Manifest], best: str | None) -> list[int]:
    """The steps that have a score, best first. Without `best`, in the order that the run chose."""
    best = best or next((x["best"] for x in reversed(manifests.values()) if "best" in x), None)
    scores = {step: x["score"] for step, x in manifests.items() if "score" in x}
    return sorted(scores, key=scores.__getitem__, reverse=best == "max") if best else []


def _is_finished(folder: epath.Path) -> bool:
    return not is_bucket(folder) or (folder / _COMMITTED).exists()


def _unfinished(path: epath.Path, pattern: re.Pattern[str]) -> Iterator[epath.Path]:
    for name in names_in(path):
        if pattern.fullmatch(name.removesuffix(_UNFINISHED)):
            is_begun = not _is_finished(path / name) and (path / name / "state").exists()
            if is_begun or name.endswith(_UNFINISHED):
                yield path / name


def _remove(folder: epath.Path) -> None:
    """Marks it as unfinished first, so that a kill leaves no half-deleted checkpoint."""
    if is_bucket(folder):
        (folder / _COMMITTED).unlink()
    else:
        folder.rename(folder := folder.with_suffix(_UNFINISHED))
    with contextlib.suppress(OSError):
        folder.rmtree()
