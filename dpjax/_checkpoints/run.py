"""One run's writes to its directory: taking the lease, making room, and starting each save."""

import warnings
from typing import Any, NamedTuple

from dpjax._checkpoints import frozen, location, ownership
from dpjax._checkpoints.directory import Directory
from dpjax._checkpoints.format import Manifest, run_of
from dpjax._checkpoints.lease import Lease
from dpjax._checkpoints.retention import Manifests, Policy
from dpjax._checkpoints.saving import Snapshot, Writer
from dpjax._core.origin import Origin, new_name
from dpjax._runtime import activity
from dpjax._runtime.world import init


class _Room(NamedTuple):
    """What process 0 finds in the directory before a save."""

    run: str
    policy: dict[str, Any]
    has_state: bool
    is_beside_another_run: bool
    frozen_name: str | None
    has_frozen: bool
    attempt: str


class Run:
    """Writes one run's checkpoints to its directory. Every process makes the same calls."""

    def __init__(self, directory: Directory, policy: Policy) -> None:
        self._directory, self._policy = directory, policy
        self._writer, self._lease = Writer(directory.path), Lease(directory.path)
        self._room: _Room | None = None
        self._removes = True
        self.own_steps: set[int] = set()
        """The steps that were saved or restored through this object."""

    def start(self, step: int, snapshot: Snapshot, notes: Manifest, origin: Origin) -> None:
        """Starts a save.

        `notes` are the part of the manifest that a second save of one state may change.
        """
        try:
            self._start(step, snapshot, notes, origin)
        except BaseException:
            self._lease.release()
            raise

    def _start(self, step: int, snapshot: Snapshot, notes: Manifest, origin: Origin) -> None:
        manifest = snapshot.manifest
        self._room = room = location.on_main(
            "Checkpoints.save", lambda: self._make_room(step, manifest, notes, origin)
        )
        self._writer.attempt = room.attempt
        if room.is_beside_another_run:
            warnings.warn(
                f"{self._directory} holds earlier checkpoints that this run did not resume from, "
                "so it will never remove them. To resume, call restore first, and save through "
                "that same Checkpoints.",
                stacklevel=5,
            )
        if room.frozen_name:
            manifest["frozen"]["folder"] = room.frozen_name
            if not room.has_frozen:
                folder = self._directory.frozen_folder(room.frozen_name)
                self._writer.write_frozen(folder, snapshot.frozen)
                location.on_main("Checkpoints.save", lambda: frozen.take_inventory(folder))
        if not room.has_state:
            manifest |= notes | room.policy | {"run": room.run}
            manifest |= {"lineage": origin.lineage, "branch": origin.branch}
            self._writer.start(self._directory.folder(step), snapshot.arrays, manifest)
        self.own_steps.add(step)

    def _make_room(self, step: int, manifest: Manifest, notes: Manifest, origin: Origin) -> _Room:
        directory = self._directory
        self._lease.hold()
        has_state, newest = ownership.is_saved(directory, step, manifest), directory.newest()
        earlier = newest[1] if newest else {}
        policy = self._policy.notes(earlier)
        is_own = newest is not None and newest[0] in self.own_steps
        is_continued = newest is not None and (
            ownership.descends(directory, newest, origin)
            or (is_own and ownership.may_descend(earlier, manifest, origin, step))
        )
        if has_state:
            run, old = run_of(earlier), {"extra": {}, **earlier}
            if old | notes | policy != old:
                directory.replace_manifest(step, old | notes | policy)
        else:
            if newest and not (is_continued or is_own):
                ownership.require_same_model(directory, newest, manifest)
            run = run_of(earlier) if is_continued else new_name()
            directory.tidy(self._expired(run, policy))
        name = frozen.name_in(manifest)
        name = name and frozen.folder_name(directory.path, name)
        if has_state and name != frozen.name_in(earlier):
            name = None  # The checkpoint that is there has its frozen leaves elsewhere.
        has_frozen = bool(name and directory.has_frozen(name))
        is_beside = bool(newest) and not (is_continued or has_state)
        return _Room(run, policy, has_state, is_beside, name, has_frozen, new_name())

    def _expired(self, run: str, policy: dict[str, Any]) -> Manifests:
        return self._directory.expired(run, policy) if self._removes else {}

    def stop_removing(self) -> None:
        self._removes = False

    def wait(self) -> None:
        try:
            self._writer.wait()
        except OSError:
            self._lease.release()
            raise

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, less those that have expired and await removal."""
        self.wait()
        room = self._room if self._writer.is_open else None
        expired = self._expired(room.run, room.policy) if room else {}
        return [step for step in self._directory.steps() if step not in expired]

    def close(self) -> None:
        """Waits for the last save, and lets go of the directory."""
        try:
            if self._writer.is_open:
                self._writer.close()
                if self._room and init().is_main:
                    with activity.working():
                        self._directory.tidy(self._expired(self._room.run, self._room.policy))
        finally:
            self._lease.release()
