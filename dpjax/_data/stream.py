"""What `batches` and `shard_batches` have in common: loops, and a position for checkpoints."""

import abc
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from dpjax._data.batch import Batch
from dpjax._data.positions import Loop, Position, Ticket

Stored = dict[str, Any]
"""A position as JSON. `_checkpoints/format.py` lists its keys."""


class Stream(abc.ABC):
    """Batches that know their positions. `Checkpoints` takes one as `data`."""

    _name: str
    """That of the public function which makes it."""
    _for_next: Iterator[Batch] | None
    """The loop that calls of `next` drive."""

    def __iter__(self) -> Iterator[Batch]:
        self._for_next = None
        return self._begin_loop(is_by_next=False)

    def __next__(self) -> Batch:
        self._for_next = self._for_next or self._begin_loop(is_by_next=True)
        return next(self._for_next)

    def _move_to(self, position: Position) -> None:
        """Makes the next loop begin at `position`."""
        self._first, self._loop = position, Loop(position, position, position)
        self._for_next = None
        self._handed_out = 0
        """The number of batches since this move, less those that were only looked at."""
        self._on_empty_loop: str | None = None
        """The warning for a first loop that has no batch left."""

    def _begin_loop(self, is_by_next: bool) -> Iterator[Batch]:
        last, start = self._loop, self._next_start()
        if last.is_a_peek:
            self._handed_out -= last.handed_out
        self._loop = Loop(start, start, start, is_by_next)
        return self._run(self._loop, self._batches(self._loop, last))

    def _run(self, loop: Loop, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            assert batch._ticket is not None
            _, loop.before, loop.after = batch._ticket
            loop.handed_out += 1
            self._handed_out += 1
            self._on_empty_loop = None
            yield batch
        loop.has_ended = True
        text, self._on_empty_loop = self._on_empty_loop, None
        if text:
            warnings.warn(text, stacklevel=2)

    def _next_start(self) -> Position:
        last = self._loop
        if last.is_a_peek:
            return last.start
        if last.has_ended:
            return last.start.in_next_loop()
        if last.is_by_next:
            return last.after._replace(follows_next=last.trained != last.after)
        return self._after_break(last)

    def _owns(self, ticket: Ticket | None) -> bool:
        return ticket is not None and ticket.loop is self._loop

    def _stored(self, position: Position) -> Stored:
        """`position` as JSON, on process 0. Every process calls it."""
        loop = self._loop
        has_ended = loop.has_ended or loop.start.first_epoch > position.first_epoch
        return {"kind": self._name, "position": position._asdict(), "loop_has_ended": has_ended}

    def _saved_position(self, stored: Stored) -> Position:
        """The position in `stored`, in a loop of this stream's number of epochs."""
        if stored["kind"] != self._name:
            raise ValueError(
                f"the checkpoint has a position in dpjax.{stored['kind']}, and data is from "
                f"{self._name}. To go on with other data, restore through a Checkpoints without "
                "data=."
            )
        return Position(**stored["position"])._replace(epochs=self._loop.start.epochs)

    @abc.abstractmethod
    def _batches(self, loop: Loop, last: Loop) -> Iterator[Batch]:
        """The batches of `loop`, each with its ticket. `last` is the loop before it."""

    @abc.abstractmethod
    def _after_break(self, loop: Loop) -> Position:
        """Where a loop begins that follows an unfinished one."""

    @abc.abstractmethod
    def _for_evaluation(self) -> Iterable[Batch]:
        """One whole loop."""

    @abc.abstractmethod
    def _track(self) -> None:
        """From now on, keeps what `_stored` needs."""

    @abc.abstractmethod
    def _resume(self, stored: Stored | None, step: int, extra: Any) -> None:
        """Moves to the position of a checkpoint, which may have none. Every process calls it."""


def skips_finished_loop(stored: Stored, extra: Any) -> bool:
    """Whether a run that was saved after the last batch of a loop resumes with the next loop.

    Otherwise its first loop is empty. That depends on how the script counts its own loops:

    - A count in `extra` has moved on only if the loop had ended before the save.
    - A count that is computed from the step has always moved on.
    - A script that has made a single loop and keeps no count has finished.
    """
    loops = _loops_begun(stored)
    return stored["loop_has_ended"] if _counts(extra) & {loops - 1, loops} else loops > 1


def _loops_begun(stored: Stored) -> int:
    position = Position(**stored["position"])
    return position.first_epoch // max(1, position.epochs) + 1


def _counts(extra: Any) -> set[int]:
    return {x for x in jax.tree.leaves(extra) if type(x) is int}


def empty_loop_warning(stored: Stored, extra: Any) -> str | None:
    """None where the stream counts the epochs, or the script's count is seen not to have moved."""
    if Position(**stored["position"]).epochs > 1 or _loops_begun(stored) - 1 in _counts(extra):
        return None
    return (
        "the checkpoint was saved after the last batch of a loop, so this loop is empty. If your "
        "own count of epochs has moved on, one has been skipped. Keep that count in "
        "checkpoints.extra, and save after the loop."
    )
