"""Saving and restoring the training state."""

import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, Literal, Self, TypeVar

from dpjax import host
from dpjax._checkpoints import (
    data_position,
    epochs,
    loading,
    location,
    ownership,
    retention,
    saving,
    states,
    stopping,
)
from dpjax._checkpoints import format as contents
from dpjax._checkpoints.directory import Damaged, Directory
from dpjax._checkpoints.retention import Policy, Unnamed
from dpjax._checkpoints.run import Run
from dpjax._core.checks import check_count, check_flag
from dpjax._core.origin import Origin, new_name
from dpjax._core.state import TrainState
from dpjax._core.trees import PyTree, listing
from dpjax._data import positions
from dpjax._data.batch import ticket_of
from dpjax._data.shard_batches import ShardBatches
from dpjax._data.stream import Stream
from dpjax._execute.replicate import refuse_donated
from dpjax._host.exchange import agree
from dpjax._launch.faults import PREEMPTED, spawn
from dpjax._launch.job import is_elastic
from dpjax._runtime.preemption import preemption
from dpjax._runtime.world import init

_State = TypeVar("_State")
_LAST_SAVE_SECONDS = 2.0  # How long a process that is failing waits for a save to finish.
_TIED_TO_PROCESSES = (
    "this job is elastic, and will fail when its size changes: the position of shard_batches is "
    "that of each process's loader. Use dpjax.batches, or a fixed --nodes."
)
_UNUSED_POSITION = (
    "the restored checkpoint has a position in its data, and this Checkpoints has no data=. Unless "
    "you have moved the data there yourself, this run has repeated examples."
)


class Checkpoints:
    """The checkpoints of one run, in a directory that all hosts share.

    Every process makes the same calls. Inside `with`, saves run in the background, and SIGTERM
    makes the job save at a step that all processes agree on and exit with status 75.

    Args:
        directory: A path, or `gs://bucket/folder`. With None, nothing is saved, restored or caught.
        keep: How many of the run's newest checkpoints remain. None keeps all. By default it is what
            the directory was last saved with, or 3. The newest finite checkpoint remains too.
        data: What `batches` or `shard_batches` returned. Its position is saved with the state, and
            `restore` moves it there.
        best: "min" or "max", to keep the checkpoint with the best score as well. The directory
            remembers it.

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
        keep: int | Unnamed | None = Unnamed.KEEP,
        data: Any = None,
        best: Literal["min", "max"] | None = None,
    ) -> None:
        init()
        self.extra: dict[str, Any] = {}
        keep = keep if keep is None or keep is Unnamed.KEEP else check_count("keep", keep)
        if best not in (None, "min", "max"):
            raise ValueError(f"best={best!r} is not valid. Pass 'min' or 'max'.")
        if not isinstance(data, Stream | None):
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
                data._read_counts = lambda: epochs.counts_in(self.extra)
            return {"call": "Checkpoints"}

        agree(check_path, location.SHARED)
        # This comes first, since a network file system caches that a path did not exist.
        self._why_read_only = location.check_shared(path := location.parsed(directory))
        if isinstance(data, ShardBatches) and is_elastic():
            warnings.warn(_TIED_TO_PROCESSES, stacklevel=2)
        if uneven := saving.uneven_devices():
            warnings.warn(uneven, stacklevel=2)  # Now, and not hours later at the first save.
            self._why_read_only = uneven
        agree(prepare, location.SHARED)
        self._run = Run(self._directory, Policy(keep, best))
        self._claim = stopping.Claim()
        self._resumed_at: int | None = None
        """The step that `restore` returned last."""
        self._is_resume_checked = self._count_had_moved_on = False
        self._has_unused_position = False
        """Whether `restore` has left a position unused that no step can check."""
        self._handed_out_at_stop: int | None = None

    def __enter__(self) -> Self:
        if self._off:
            return self
        if not _open:
            preemption.catch(_save_and_stop)
        _open.append(self)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, frames: Any) -> None:
        if self._off:
            return
        try:
            if isinstance(error, Exception) and init().size > 1:
                spawn(self._run.close).join(_LAST_SAVE_SECONDS)  # A peer that it needs may be gone.
            else:
                self._run.close()
        finally:
            _open.remove(self)
            if not _open:
                preemption.release()
        # A SIGTERM that no step followed must still end the job.
        must_stop = preemption.requested and not preemption.is_only_to_grow
        if error is None and any(host.all_gather_object(must_stop)) and not _open:
            raise SystemExit(PREEMPTED)

    def save(self, state: PyTree, *, step: int | None = None, score: Any = None) -> None:
        """Starts to save `state`. The checkpoint appears whole or not at all.

        The state may be donated to the next step at once. If a save fails, the next call raises.

        Args:
            state: A `TrainState`, or any other pytree of arrays, such as Flax's `TrainState`.
            step: The checkpoint's number. By default `state.step`, or `state["step"]`.
            score: The number that `best` compares.
        """
        if not self._off:
            self._save(state, step, score)
        preemption.point(state)

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first. It waits for a save that is under way."""
        return [] if self._off else self._run.steps()

    def restore(
        self, state: _State, *, step: loading.WantedStep = None, skip_damaged: bool = False
    ) -> _State:
        """A checkpoint, laid out like `state`, or `state` itself if there is none.

        Args:
            state: A `TrainState` or any other pytree. It may hold `ShapeDtypeStruct`s, as from
                `jax.eval_shape`. If nothing else refers to it, as in `restore(init(params))`, it
                is freed before the checkpoint is read.
            step: A number or "best". One that is missing is an error. By default the newest.
            skip_damaged: Whether to take the one before a damaged checkpoint, or the next best. The
                damaged one is then moved aside with a warning.
        """
        if self._off and step is not None:
            raise ValueError(f"step={step!r} cannot be restored, since the directory is None.")
        if self._off:
            return state
        refuse_donated(state)
        self._run.wait()
        origin, choices = _origin_of(state), list[int]()
        state = loading.with_shardings(state)

        def choose() -> dict[str, str]:
            choices.extend(self._directory.choices(loading.checked_step(step), self._best))
            if not check_flag("skip_damaged", skip_damaged):
                del choices[1:]
            return {"checkpoints to try": str(choices)}

        self._agree("restore", state, choose)
        self._claim.lineage, self._claim.has_restored = origin.lineage, True
        if not choices:
            if loading.is_abstract(state):
                raise ValueError(
                    f"{self._directory} holds no checkpoint, and the state holds only shapes. Call "
                    "init for a first run: checkpoints.steps() is then empty."
                )
            return state
        target = states.target_of(state)
        del state  # So that there are never two.
        number, manifest, state = self._load(choices, target, skip_damaged)
        self._resumed_at, self._is_resume_checked = number, False
        self._run.own_steps.add(number)
        lineage, source = origin.lineage or new_name(), (str(self._directory), number)
        if isinstance(state, TrainState):
            self._claim.lineage = lineage
        return states.marked_as_restored(state, manifest, lineage, source)

    def _load(
        self, choices: list[int], target: states.Target, skip_damaged: bool
    ) -> tuple[int, contents.Manifest, Any]:
        """Loads the first of `choices` that is whole, and sets aside the damaged ones before it.

        If none is whole, all stay where they are.
        """
        damage: dict[int, str] = {}
        for step in choices:
            try:
                manifest = self._manifest(step)
                state = states.load(self._directory, step, manifest, target)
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
        self._resume_data(manifest, step)
        for bad, why in damage.items():
            aside = location.on_main("restore", functools.partial(self._directory.set_aside, bad))
            warnings.warn(f"{why}. It is now {aside}, and step {step} is restored.", stacklevel=3)
        if "not_finite" in manifest:
            self._warn_of_a_better_one(step)
        return step, manifest, state

    def _resume_data(self, manifest: contents.Manifest, step: int) -> None:
        if self._data is not None:
            stored = data_position.to_resume(manifest)
            self._data._resume(stored, step)
            self._count_had_moved_on = bool(stored and stored["count_has_moved_on"])
        self.extra.update(manifest.get("extra", {}))
        if self._data is not None:
            self._data._loop.counts = self._data._read_counts()
        is_checked = self._data is not None or contents.is_train_state(manifest)
        self._has_unused_position = "data" in manifest and not is_checked

    def _warn_of_a_better_one(self, step: int) -> None:
        def newest_finite() -> int:
            manifests = self._directory.manifests()
            return retention.newest_finite({k: x for k, x in manifests.items() if k <= step})

        if (finite := location.on_main("restore", newest_finite)) != step:
            warnings.warn(
                f"step {step} holds a NaN or an infinity that step {finite} does not. To go back, "
                f"restore with step={finite}, and save in a new directory.",
                stacklevel=4,
            )

    def _manifest(self, step: int) -> contents.Manifest:
        def read() -> contents.Manifest | str:
            try:
                return self._directory.manifest(step)
            except Damaged as error:
                return error.summary

        if isinstance(found := location.on_main("restore", read), str):
            raise Damaged(found)
        return found

    def _save(
        self, state: PyTree, step: Any = None, score: Any = None, upcoming: Any = None
    ) -> None:
        """Starts a save.

        `upcoming` is the batch that a step was about to use when SIGTERM stopped it.
        """
        if self._why_read_only:
            raise ValueError(self._why_read_only)
        refuse_donated(state)
        self._run.wait()
        notes: contents.Manifest = {}

        def prepare() -> dict[str, str]:
            if loading.is_abstract(state):
                raise TypeError("the state holds shapes, with no values. Save one from a step.")
            if not isinstance(self.extra, dict):
                raise TypeError(f"extra is a {type(self.extra).__name__}. It must stay a dict.")
            notes.update(saving.checked_score(score))
            if self.extra or self._claim.has_restored:
                notes["extra"] = saving.as_json(self.extra, "extra")
            return {"step": str(states.step_to_save(state, step))}

        self._agree("save", state, prepare)
        number, origin = states.step_to_save(state, step), _origin_of(state)
        record = self._checked_record(state)
        if self._has_unused_position and number != self._resumed_at:
            self._has_unused_position = False
            warnings.warn(_UNUSED_POSITION, stacklevel=3)
        if self._data is not None:
            steps = number - (self._resumed_at or 0) if step is None else None
            position = data_position.to_save(self._data, record, number, steps, upcoming)
            moved_on = self._count_had_moved_on and number == self._resumed_at
            notes["data"] = data_position.as_json(self._data, position, number, moved_on)
        self._run.start(number, states.snapshot(state), notes, origin)
        self._claim.lineage, self._claim.has_saved = origin.lineage, True
        if self not in _open:
            self._run.close()
            host.barrier()

    def _checked_record(self, state: PyTree) -> positions.Record | None:
        """The state's record of its position in the data, checked for an accidental jump.

        A step inside the user's `jit` cannot check its batch's position, so the save does.
        """
        if not isinstance(state, TrainState) or state.position is None:
            return None
        record = positions.read_record(state.position)
        is_resumed = record.jump_step == self._resumed_at and not self._is_resume_checked
        positions.check_jump(record.jump, is_resumed)
        self._is_resume_checked |= is_resumed
        return record

    def _agree(self, call: str, state: PyTree, terms: Callable[[], dict[str, str]]) -> None:
        def with_types() -> dict[str, str]:
            self._claim.types = states.types(state)
            return {"call": f"Checkpoints.{call}"} | terms() | self._claim.types

        agree(with_types, location.SHARED)

    def _is_between_batches(self) -> bool:
        """After SIGTERM, whether no step has used the batch that `data` handed out last."""
        assert self._data is not None
        loop, handed_out = self._data._loop, self._data._handed_out
        if self._handed_out_at_stop is None:
            self._handed_out_at_stop = handed_out
        if loop.trained:
            return loop.trained != loop.after
        # A step on rebuilt batches leaves no mark, so only a newer batch is known to be unused.
        return handed_out != self._handed_out_at_stop


def _origin_of(state: PyTree) -> Origin:
    return state.origin if isinstance(state, TrainState) else Origin()


_open: list[Checkpoints] = []
"""The `Checkpoints` instances whose `with` block is open."""


def _save_and_stop(state: PyTree, upcoming: Any) -> None:
    """After SIGTERM, saves `state` in the directory that it would be resumed from, and exits.

    A script may take several steps on one batch, or train several states in turn, as a GAN does.
    Until the next batch, and while another open directory still awaits its state, this returns
    instead, and is called again at the next step. `upcoming` is None at the end of a save.
    """
    owners = {checkpoints._claim: checkpoints for checkpoints in _open}
    between = [x._is_between_batches() for x in _open if x._data is not None]
    ticket = ticket_of(upcoming)
    is_in_a_batch = ticket.loop.trained == ticket.after if ticket else not any(between)
    may_wait = preemption.overdue() < stopping.MOST_STEPS
    has_begun = any(claim.has_stopped for claim in owners)
    if upcoming is not None and between and is_in_a_batch and may_wait and not has_begun:
        return
    origin, step = _origin_of(state), states.own_step(state)
    is_from_scratch = step is not None and ownership.is_from_scratch(origin, step)
    found = stopping.candidates(list(owners), origin.lineage, states.types(state), is_from_scratch)
    if len(found) == 1 and not found[0].has_stopped:
        found[0].has_stopped, checkpoints = True, owners[found[0]]
        checkpoints._run.stop_removing()
        if step is not None:  # Otherwise the user has just saved it, under a number of theirs.
            checkpoints._save(state, upcoming=upcoming)
        checkpoints._run.close()
        _say(f"saved step {max(checkpoints._run.own_steps)} in {checkpoints._directory}")
    is_awaited = any(not (x.has_stopped or x in found or x.types is None) for x in owners)
    if is_awaited and preemption.overdue() < (2 if between else 1) * stopping.MOST_STEPS:
        return
    if len(found) > 1:
        places = " or ".join(str(owners[claim]._directory) for claim in found)
        _say(f"step {step} is not saved, as it could belong in {places}. Open one at a time")
    raise SystemExit(PREEMPTED)


def _say(text: str) -> None:
    if init().is_main:
        reason = "to grow" if preemption.is_only_to_grow else "SIGTERM"
        print(f"dpjax: {reason}: {text}", file=sys.stderr)
