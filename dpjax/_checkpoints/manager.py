"""Saving and restoring the training state."""

import os
import sys
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from dpjax import host
from dpjax._checkpoints import disk, trails
from dpjax._checkpoints import format as contents
from dpjax._collectives.shards import unpadded
from dpjax._core.checks import check_count
from dpjax._core.state import TrainState
from dpjax._execute.replicate import mesh_of, on_mesh, refuse_donated
from dpjax._host.exchange import agree
from dpjax._launch.faults import PREEMPTED, spawn
from dpjax._runtime import activity
from dpjax._runtime.preemption import preemption
from dpjax._runtime.world import init

_SHARED = "Every process must pass the same state, and a directory that all hosts share."
_LAST_SAVE_SECONDS = 2.0  # How long a process that is failing waits for a save to finish.


class Checkpoints:
    """The newest `keep` checkpoints of one run, in a directory that all hosts share.

    Every process makes the same calls. Inside `with`, saves run in the background, and SIGTERM
    makes the job save at a step that all processes agree on and exit with status 75. With None for
    the directory, nothing is saved, restored or caught.

    Example:
        >>> init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(0.1))
        >>> with dpjax.Checkpoints("run") as checkpoints:
        ...     state = checkpoints.restore(init(1.0))
        ...     for batch in dpjax.batches(np.ones(8), 4, start=int(state.step)):
        ...         state, _ = step(state, batch)
        ...         checkpoints.save(state)
        >>> int(dpjax.Checkpoints("run").restore(init(1.0)).step)
        2
    """

    def __init__(self, directory: str | os.PathLike[str] | None, *, keep: int = 3) -> None:
        init()
        self._keep = check_count("keep", keep)
        self._off = directory is None
        if directory is None:
            return
        if not os.fspath(directory).strip() or "://" in os.fspath(directory):
            raise ValueError(f"directory={directory!r} is not valid. Pass a path on a file system.")
        self._directory = Path(directory).expanduser().resolve()
        if self._directory.is_file():
            raise ValueError(f"{self._directory} is a file. Pass a directory.")
        if disk.is_checkpoint(self._directory):
            raise ValueError(f"{self._directory} is one checkpoint. Pass the directory above it.")
        self._writer: ocp.AsyncCheckpointer | None = None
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
        if error is None and any(host.all_gather_object(preemption.requested)) and not _open:
            raise SystemExit(PREEMPTED)

    def save(self, state: TrainState) -> None:
        """Starts to save `state` under its step. It appears whole or not at all.

        The state may be donated to the next step at once. If a save fails, the next call raises.
        """
        if not self._off:
            self._save(state)
            self._trail.key, self._trail.saved = state.key, True
        preemption.point(state)

    def restore(self, state: TrainState) -> TrainState:
        """The newest checkpoint, laid out like `state`, or `state` itself if there is none."""
        if self._off:
            return state
        checked, step = self._agree("restore", state)
        restored = checked if step is None else disk.load(self._directory, step, checked)
        _follow(state, restored)
        self._trail.key, self._trail.restored = restored.key, True
        return restored

    def _save(self, state: TrainState) -> None:
        state, latest = self._agree("save", state)
        step, flat = int(state.step), contents.flatten(unpadded(state, mesh_of(state)))
        arrays = contents.stored(flat)
        sums = contents.checksums(arrays)
        leaves = {name: [kind, sums.get(name)] for name, kind in contents.types(flat).items()}
        if latest is not None and latest >= step:
            # Saving the same state again is no error. The reducers' state is left out of the
            # comparison, because restoring on another number of devices changes it.
            sides = disk.manifest(self._directory, latest)["leaves"], leaves
            theirs, ours = ({k: x[k] for k in x if not k.startswith("compression/")} for x in sides)
            if latest == step and theirs == ours:
                return
            raise ValueError(
                f"{self._directory} already holds step {latest}, and this is another state, at "
                f"step {step}. To resume, call restore first. To start afresh, use a new directory."
            )
        if mesh_of(state).devices.flat[0].platform == "cpu":
            arrays = jax.tree.map(jnp.copy, arrays)  # Orbax would read memory that a step reuses.
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(contents.nest(arrays)),
            manifest=ocp.args.JsonSave({"format": contents.FORMAT, "leaves": leaves}),
        )
        with activity.working():
            self._writer = self._writer or disk.writer(self._directory)
            self._tidy()
            self._writer.save(self._directory / str(step), args=items)
        if self not in _open:
            self._close()
            host.barrier()

    def _agree(self, call: str, state: TrainState) -> tuple[TrainState, int | None]:
        """The checked state, and the newest step on disk, once all processes agree on both."""
        if not isinstance(state, TrainState):
            raise TypeError(f"state is a {type(state).__name__}. Pass a dpjax.TrainState.")
        refuse_donated(state)
        self._wait_for_save()
        state = on_mesh(mesh_of(state), keep_split=True, state=state)["state"]
        self._trail.types, latest = contents.types(contents.flatten(state)), None

        def prepare() -> dict[str, str]:
            nonlocal latest
            latest = max(disk.steps(self._directory), default=None)
            terms = {"call": f"Checkpoints.{call}", "newest checkpoint": str(latest)}
            return terms | {"step": str(state.step)} | (self._trail.types or {})

        agree(prepare, _SHARED)
        return state, latest

    def _wait_for_save(self) -> None:
        # Only this process raises. The others may be blocked inside Orbax, and could not agree.
        try:
            with activity.working():
                if self._writer:
                    self._writer.wait_until_finished()
        except Exception as error:
            self._writer = None
            raise OSError(
                f"a checkpoint could not be written to {self._directory}, and the earlier ones "
                f"remain. Check its free space and permissions. ({str(error)[:300]})"
            ) from error

    def _close(self) -> None:
        self._wait_for_save()
        if self._writer:
            self._writer.close()
            self._writer = None
            with activity.working():
                self._tidy()

    def _tidy(self) -> None:
        disk.tidy(self._directory, None if self._trail.stopped else self._keep)


_open: list[Checkpoints] = []
"""The instances whose `with` block is open."""


def _follow(old: TrainState, new: TrainState) -> None:
    """Moves the trails that ended at `old` on to `new`, the state that was made from it."""
    for checkpoints in _open:
        if checkpoints._trail.key is old.key:
            checkpoints._trail.key, checkpoints._trail.stepped_at = new.key, preemption.points


def _save_and_stop(state: TrainState) -> None:
    """After SIGTERM, saves `state` in the directory that it would be resumed from, and exits.

    A script may train several states in turn, as a GAN does. While another open directory still
    awaits its state, this returns instead, and is called again at the next step.
    """
    owners = {checkpoints._trail: checkpoints for checkpoints in _open}
    types = contents.types(contents.flatten(state))
    found = trails.candidates(list(owners), types, state.key, preemption.points)
    if (trail := trails.chosen(found, state.key)) and not trail.stopped:
        trail.stopped = True
        owners[trail]._save(state)
        owners[trail]._close()
        _say(f"saved step {state.step} in {owners[trail]._directory}")
    done = [t for t in owners if t.stopped or t in found or t.types is None]
    if len(done) < len(owners) and preemption.overdue() < trails.MAX_GAP:
        return
    if found and not trail:
        places = " or ".join(str(owners[t]._directory) for t in found)
        _say(f"step {state.step} is not saved, as it could belong in {places}. Open one at a time")
    raise SystemExit(PREEMPTED)


def _say(text: str) -> None:
    if init().is_main:
        print(f"dpjax: SIGTERM: {text}", file=sys.stderr)
