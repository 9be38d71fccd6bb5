"""Saving and restoring the training state."""

import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, Literal, Self

from dpjax import host
from dpjax._checkpoints import format as contents
from dpjax._checkpoints import loading, location, saving, trails
from dpjax._checkpoints.directory import Damaged, Directory
from dpjax._checkpoints.ownership import Ownership
from dpjax._core.checks import check_count, check_flag
from dpjax._core.state import TrainState
from dpjax._core.trees import listing
from dpjax._data import positions
from dpjax._data.shard_batches import ShardBatches
from dpjax._execute.replicate import mesh_of, on_mesh, refuse_donated
from dpjax._host.exchange import agree
from dpjax._launch.faults import PREEMPTED, spawn
from dpjax._launch.job import is_elastic
from dpjax._runtime import activity
from dpjax._runtime.preemption import preemption
from dpjax._runtime.world import init

_LAST_SAVE_SECONDS = 2.0  # How long a process that is failing waits for a save to finish.
_TIED_TO_PROCESSES = (
    "this job is elastic, and will fail when its size changes: the position of shard_batches is "
    "that of each process's loader. Use dpjax.batches, or a fixed --nodes."
)


class Checkpoints:
    """The checkpoints of one run, in a directory that all hosts share.

    Every process makes the same calls. Inside `with`, saves run in the background, and SIGTERM
    makes the job save at a step that all processes agree on and exit with status 75.

    Args:
        directory: A path, or `gs://bucket/folder`. With None, nothing is saved, restored or caught.
        keep: How many of the newest checkpoints remain. None keeps all.
        data: What `batches` or `shard_batches` returned. Its position is saved with the state, and
            `restore` moves it there.
        best: "min" or "max", to keep the checkpoint with the best score as well.

    Attributes:
        extra: A dict of JSON values. Every save stores process 0's, and `restore` fills it.

    Example:
        >>> init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(0.1))
        >>> train = dpjax.batches(np.ones(8), 4)
        >>> with dpjax.Checkpoints("run", data=train) as checkpoints:
        ...     state = checkpoints.restore(init(1.0))
        ...     for batch in train:
        ...         state, _ = step(state, batch)
        ...         checkpoints.save(state)
        >>> checkpoints.steps()
        [1, 2]
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None,
        *,
        keep: int | None = 3,
        data: Any = None,
        best: Literal["min", "max"] | None = None,
    ) -> None:
        init()
        self.extra: dict[str, Any] = {}
        self._keep = None if keep is None else check_count("keep", keep)
        if best not in (None, "min", "max"):
            raise ValueError(f"best={best!r} is not valid. Pass 'min' or 'max'.")
        if not isinstance(data, positions.Stream | None):
            raise TypeError(
                f"data is a {type(data).__name__}. Pass what dpjax.batches or dpjax.shard_batches "
                "returned, and loop over that same object."
            )
        self._data, self._best, self._off = data, best, directory is None
        if directory is None:
            return

        def check_path() -> dict[str, str]:
            location.parsed(directory)
            return {"call": "Checkpoints", "data": type(data).__name__}

        def prepare() -> dict[str, str]:
            self._directory = Directory(path)
            if data is not None:
                data._track()
            return {"call": "Checkpoints"}

        agree(check_path, location.SHARED)
        # First, since a network file system remembers for a while that a path did not exist.
        self._why_read_only = location.check_shared(path := location.parsed(directory))
        if isinstance(data, ShardBatches) and is_elastic():
            warnings.warn(_TIED_TO_PROCESSES, stacklevel=2)
        if uneven := saving.uneven_devices():
            warnings.warn(uneven, stacklevel=2)  # Now, and not hours later at the first save.
            self._why_read_only = uneven
        agree(prepare, location.SHARED)
        self._writer, self._owner = saving.Writer(path), Ownership(self._directory)
        self._trail = trails.Trail()

    def __enter__(self) -> Self:
        if self._off:
            return self
        if not _open:
            preemption.catch(_save_and_stop, _follow)
        _open.append(self)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, frames: Any) -> None:
        if self._off:
            return
        try:
            if isinstance(error, Exception) and init().size > 1:
                spawn(self._close).join(_LAST_SAVE_SECONDS)  # A peer that it needs may be gone.
            else:
                self._close()
        finally:
            _open.remove(self)
            if not _open:
                preemption.release()
        # A SIGTERM that no step followed must still end the job.
        must_stop = preemption.requested and not preemption.is_only_to_grow
        if error is None and any(host.all_gather_object(must_stop)) and not _open:
            raise SystemExit(PREEMPTED)

    def save(self, state: TrainState, *, score: Any = None) -> None:
        """Starts to save `state` under its step. It appears whole or not at all.

        The state may be donated to the next step at once. If a save fails, the next call raises.
        `score` is the number that `best` compares.
        """
        if not self._off:
            self._save(state, score)
            self._trail.key, self._trail.saved = state.key, True
        preemption.point(state, before_step=False)

    def steps(self) -> list[int]:
        """Those that have a checkpoint, oldest first. It waits for a save that is under way."""
        if self._off:
            return []
        self._writer.wait()
        expired = self._expired() if self._writer.is_open else []
        return [step for step in self._directory.steps() if step not in expired]

    def restore(
        self, state: TrainState, *, step: loading.Step = None, skip_damaged: bool = False
    ) -> TrainState:
        """A checkpoint, laid out like `state`, or `state` itself if there is none.

        Args:
            state: It may hold `ShapeDtypeStruct`s, as from `jax.eval_shape`. If nothing else refers
                to it, as in `restore(init(params))`, it is freed before the checkpoint is read.
            step: A number or "best". One that is missing is an error. By default the newest.
            skip_damaged: Whether to take the one before a damaged checkpoint, or the next best. The
                damaged one is then moved aside with a warning.
        """
        if self._off and step is not None:
            raise ValueError(f"step={step!r} cannot be restored, since the directory is None.")
        if self._off:
            return state
        old_key = getattr(state, "key", None)
        state, choices = self._checked(state), list[int]()

        def choose() -> dict[str, str]:
            choices.extend(self._directory.choices(loading.checked_step(step), self._best))
            if not check_flag("skip_damaged", skip_damaged):
                del choices[1:]
            return {"checkpoints to try": str(choices)}

        self._agree("restore", choose)
        if choices:
            like, reducers = loading.outline(state), state.compression
            del state  # So that there are never two.
            state = self._load(choices, like, reducers, skip_damaged)
        elif loading.is_abstract(state):
            raise ValueError(
                f"{self._directory} holds no checkpoint, and the state holds only shapes. Call "
                "init for a first run: checkpoints.steps() is then empty."
            )
        if self._data is not None:
            self._data._cursor.note(state.key)
        _follow(old_key, state.key)
        self._trail.key, self._trail.restored = state.key, True
        return state

    def _load(
        self, choices: list[int], like: TrainState, reducers: Any, skip_damaged: bool
    ) -> TrainState:
        """The first of `choices` that is whole. If none is, all stay where they are."""
        damage: dict[int, str] = {}
        for step in choices:
            try:
                manifest = self._manifest(step)
                state = loading.load_state(self._directory, step, manifest, like, reducers)
                break
            except Damaged as error:
                if not skip_damaged:
                    raise
                damage[step] = error.summary  # Not the error, whose frames hold arrays.
        else:
            raise ValueError(
                f"no checkpoint in {self._directory} can be read:{listing(damage.values())}"
                "To start afresh, move them away."
            )
        if self._data is not None:
            self._data._resume(manifest.get("data"), step)
        for bad, why in damage.items():
            aside = location.on_main("restore", functools.partial(self._directory.set_aside, bad))
            warnings.warn(f"{why}. It is now {aside}, and step {step} is restored.", stacklevel=3)
        positions.note_restore(state.key, step, mesh_of(state).size, manifest.get("feeding"))
        self.extra.update(manifest.get("extra", {}))
        self._owner.add(step, manifest)
        return state

    def _manifest(self, step: int) -> contents.Manifest:
        def read() -> contents.Manifest | str:
            try:
                return self._directory.manifest(step)
            except Damaged as error:
                return error.summary

        if isinstance(found := location.on_main("restore", read), str):
            raise Damaged(found)
        return found

    def _save(self, state: TrainState, score: Any = None, before_step: bool = False) -> None:
        if self._why_read_only:
            raise ValueError(self._why_read_only)
        key, state = getattr(state, "key", None), self._checked(state)
        notes: contents.Manifest = {"best": self._best} if self._best else {}

        def prepare() -> dict[str, str]:
            if loading.is_abstract(state):
                raise TypeError("the state holds shapes, with no values. Save one from a step.")
            if not isinstance(self.extra, dict):
                raise TypeError(f"extra is a {type(self.extra).__name__}. It must stay a dict.")
            notes.update(saving.checked_score(score))
            if self.extra or self._trail.restored:
                notes["extra"] = saving.as_json(self.extra, "extra")
            return {"step": str(state.step)}

        self._agree("save", prepare)
        if self._data is not None:
            notes["data"] = self._data._stored(self._data._cursor.position_of(key, before_step))
        step, (manifest, arrays, frozen) = int(state.step), saving.snapshot(state)
        manifest |= notes | {"feeding": positions.stored_feeding(key, mesh_of(state).size)}

        def make_room() -> tuple[bool, bool, int | None]:
            """Whether the state and its frozen leaves are there, and the run's first step."""
            if self._owner.repeats(step, manifest):
                old: contents.Manifest = {"extra": {}} | self._directory.manifest(step)
                if old | notes != old:
                    self._directory.replace_manifest(step, old | notes)
                return True, True, old.get("since", 0)
            self._tidy()
            has_frozen = not frozen or self._directory.has_frozen(manifest["frozen"]["folder"])
            return False, has_frozen, self._owner.since()

        has_state, has_frozen, since = location.on_main("Checkpoints.save", make_room)
        manifest["since"] = step if since is None else since
        if since is None:
            warnings.warn(
                f"{self._directory} holds earlier checkpoints that this run did not resume from, "
                "so it will never remove them. To resume, call restore first.",
                stacklevel=3,
            )
        if not has_frozen:
            folder = self._directory.frozen_folder(manifest["frozen"]["folder"])
            self._writer.write_frozen(folder, frozen)
        if not has_state:
            self._writer.start(self._directory.folder(step), arrays, manifest)
        self._owner.add(step, manifest)
        if self not in _open:
            self._close()
            host.barrier()

    def _checked(self, state: TrainState) -> TrainState:
        if not isinstance(state, TrainState):
            raise TypeError(f"state is a {type(state).__name__}. Pass a dpjax.TrainState.")
        refuse_donated(state)
        self._writer.wait()
        state = loading.with_shardings(state)
        state = on_mesh(mesh_of(state), keep_split=True, state=state)["state"]
        self._trail.types = contents.types(contents.flatten(state))
        return state

    def _agree(self, call: str, terms: Callable[[], dict[str, str]]) -> None:
        name, types = {"call": f"Checkpoints.{call}"}, self._trail.types or {}
        agree(lambda: name | terms() | types, location.SHARED)

    def _close(self) -> None:
        if self._writer.is_open:
            self._writer.close()
            with activity.working():
                self._tidy()

    def _expired(self) -> list[int]:
        keep = None if self._trail.stopped else self._keep
        return self._directory.expired(keep, self._best, self._owner.is_ours)

    def _tidy(self) -> None:
        if init().is_main:
            self._directory.tidy(self._expired())


_open: list[Checkpoints] = []
"""The instances whose `with` block is open."""


def _follow(old_key: Any, new_key: Any) -> None:
    """Moves the trails that ended at a state on to the state that was made from it."""
    for checkpoints in _open:
        if checkpoints._trail.key is old_key:
            checkpoints._trail.key, checkpoints._trail.stepped_at = new_key, preemption.points


def _save_and_stop(state: TrainState, before_step: bool) -> None:
    """After SIGTERM, saves `state` in the directory that it would be resumed from, and exits.

    A script may take several steps on one batch, or train several states in turn, as a GAN does.
    Until the next batch, and while another open directory still awaits its state, this returns
    instead, and is called again at the next step.
    """
    cursors = [x._data._cursor for x in _open if x._data is not None]
    in_a_batch = cursors and not any(cursor.is_between_batches for cursor in cursors)
    has_begun = any(x._trail.stopped for x in _open)
    may_wait = preemption.overdue() < trails.MAX_GAP
    if before_step and in_a_batch and may_wait and not has_begun:
        return
    owners = {checkpoints._trail: checkpoints for checkpoints in _open}
    types = contents.types(contents.flatten(state))
    found = trails.candidates(list(owners), types, state.key, preemption.points)
    if (trail := trails.chosen(found, state.key)) and not trail.stopped:
        trail.stopped = True
        owners[trail]._save(state, before_step=before_step)
        owners[trail]._close()
        _say(f"saved step {state.step} in {owners[trail]._directory}")
    done = [t for t in owners if t.stopped or t in found or t.types is None]
    if len(done) < len(owners) and preemption.overdue() < (2 if cursors else 1) * trails.MAX_GAP:
        return
    if found and not trail:
        places = " or ".join(str(owners[t]._directory) for t in found)
        _say(f"step {state.step} is not saved, as it could belong in {places}. Open one at a time")
    raise SystemExit(PREEMPTED)


def _say(text: str) -> None:
    if init().is_main:
        reason = "to grow" if preemption.is_only_to_grow else "SIGTERM"
        print(f"dpjax: {reason}: {text}", file=sys.stderr)
