"""Which data a training state has seen, for its checkpoint.

A loop may have fetched a batch that no step has used yet. So each batch carries its *origin*, the
stream that it came from and the *position* after it, and each step notes that position for the
state that it returns. A state is recognised by the identity of its `key` array, which needs no read
from a device. One that came out of the user's own `jit` has no note, and is taken to have seen
every batch that was handed out.
"""

import abc
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dpjax._data.batch import Batch

RowCounts = dict[Any, set[int]]
"""The rows per device that have been used so far, for each type of row."""
_STATES = 32  # How many of the latest states are remembered.
_REBUILT = (
    "the loop has read batches that no step was given as they came, so the saved position counts "
    "all of them as used. If the loop reads ahead, pass each batch to the step unchanged."
)
_OTHER_DATA = (
    "this state was trained, and no batch was taken from what Checkpoints has as data=, so a "
    "resumed run would repeat examples. Loop over that same object."
)


def _noted(notes: Iterable[tuple[Any, Any]], key: Any, default: Any) -> Any:
    return next((note for own, note in notes if own is key), default)


class Cursor:
    """The positions of one stream. It does not refer to the stream, so batches keep none alive."""

    def __init__(self, position: Any, batching: dict[str, int] | None = None) -> None:
        self.batching = batching
        """For `batches`, the dataset's length and the batch size."""
        self._notes = deque[tuple[Any, Any]](maxlen=_STATES)
        self.move_to(position)

    def move_to(self, position: Any) -> None:
        self._before = self._handed_out = self._used = position
        self._unused = 0
        """How many batches of this loop were handed out since a step last used one."""
        self._has_begun = self._is_first = self._is_ahead = False
        self._doubt: str | None = None
        self.is_between_batches = True
        """Whether no step has used the batch that was handed out last."""

    def begin_loop(self, position: Any) -> None:
        self._handed_out, self._unused, self._is_first = position, 0, True

    def hand_out(self, batch: Batch, position: Any) -> Batch:
        self._before, self._handed_out, self.is_between_batches = self._handed_out, position, True
        self._is_first &= not self._unused
        self._unused, self._has_begun = self._unused + 1, True
        vars(batch)["_origin"] = self, position
        return batch

    def note_step(self, origin: tuple["Cursor", Any] | None, key: Any) -> None:
        # A batch that the user has rebuilt has no origin.
        if origin is None or origin[0] is self:
            self._is_ahead |= self._unused > 1
            self._used = origin[1] if origin else self._handed_out
            self._doubt = _REBUILT if origin is None and self._is_ahead else None
            self._unused, self._is_first, self.is_between_batches = 0, False, False
        if not self._has_begun:
            self._doubt = _OTHER_DATA
        self.note(key)

    def note(self, key: Any) -> None:
        self._notes.appendleft((key, (self._used, self._doubt)))

    def position_of(self, key: Any, before_step: bool) -> Any:
        """With `before_step`, a step is about to use the batch that was handed out last."""
        is_unused = before_step and self.is_between_batches
        if is_unused and self._is_first:
            return self._before  # The new loop's start, and not the last loop's end.
        default = self._before if is_unused else self._handed_out
        position, doubt = _noted(self._notes, key, (default, None))
        if doubt:
            warnings.warn(doubt, stacklevel=4)
        return position


class Stream(abc.ABC):
    """What `batches` and `shard_batches` return, and `Checkpoints` takes as `data`."""

    _cursor: Cursor
    _is_tracked = False

    def _track(self) -> None:
        """From now on, keeps the positions that a save needs."""
        _tracked.add(self._cursor)
        self._is_tracked = True

    def _for_evaluation(self) -> Iterable[Batch]:
        """A pass that leaves the position alone, if there can be one."""
        return self

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Batch]: ...

    @abc.abstractmethod
    def _stored(self, position: Any) -> dict[str, Any]:
        """As JSON, on process 0. Every process calls it."""

    @abc.abstractmethod
    def _resume(self, stored: dict[str, Any] | None, step: int) -> None:
        """Moves to the position of a checkpoint, which may have none. Every process calls it."""


def require_kind(stored: dict[str, Any], kind: str) -> None:
    if stored["kind"] != kind:
        raise ValueError(
            f"the checkpoint has a position in dpjax.{stored['kind']}, and data is from {kind}. "
            "To go on with other data, restore through a Checkpoints without data=."
        )


class Feeding(NamedTuple):
    """How a state was fed, which is known without `data=` too."""

    sizes: RowCounts | None = None
    """What its step pads plain arrays to. Other padding would draw other random numbers."""
    batching: dict[str, int] | None = None


_tracked = weakref.WeakSet[Cursor]()
_feedings = deque[tuple[Any, Feeding]](maxlen=_STATES)
_restored: dict[int, tuple[Any, RowCounts]] = {}
"""By the id of its key, each restored state that no step has had yet."""
restored_batching: dict[int, dict[str, int]] = {}
"""By its step, that of the state that was restored last."""


def note_step(batch: Any, key: Any, sizes: RowCounts | None) -> None:
    """`key` is that of the state that a step has made from `batch`."""
    origin = batch._origin if isinstance(batch, Batch) else None
    _feedings.appendleft((key, Feeding(sizes, origin[0].batching if origin else None)))
    for cursor in _tracked or ():
        cursor.note_step(origin, key)


def stored_feeding(key: Any, devices: int) -> dict[str, Any]:
    sizes, batching = _noted(_feedings, key, Feeding())
    sizes = [[types, sorted(used)] for types, used in (sizes or {}).items()]
    return {"devices": devices, "sizes": sizes, "batching": batching}


def note_restore(key: Any, step: int, devices: int, stored: dict[str, Any] | None) -> None:
    restored_batching.clear()
    if not stored:
        return
    pairs = stored["sizes"] if stored["devices"] == devices else []
    if sizes := {tuple(map(tuple, types)): set(used) for types, used in pairs}:
        _restored[id(key)] = key, sizes
    if stored["batching"]:
        restored_batching[step] = stored["batching"]
    _feedings.appendleft((key, Feeding(sizes, stored["batching"])))


def adopt_sizes(key: Any, sizes: RowCounts | None) -> None:
    """If the state was just restored, adds to `sizes` those that its run had used."""
    if _restored and (found := _restored.pop(id(key), None)) and sizes is not None:
        for types, used in found[1].items():
            sizes.setdefault(types, set()).update(used)
