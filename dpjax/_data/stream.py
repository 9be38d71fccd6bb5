"""What `batches` and `shard_batches` have in common: loops, and a position for checkpoints."""

import abc
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dpjax._data.batch import Batch
from dpjax._data.positions import Loop, Position, Ticket

Stored = dict[str, Any]
"""A position as JSON. `_checkpoints/format.py` lists its keys."""
_MOST_LOOPS = 8
_MANY_PEEKS = 8
_EMPTY_LOOP = (
    "the checkpoint was saved after the last batch of a loop, so this loop is empty. That is right "
    "if the run has finished, or if your own count of epochs still names that loop. If the count "
    "had moved on, an epoch is skipped. Keep it in checkpoints.extra, and raise it after each loop."
)


class Stream(abc.ABC):
    """Batches that know their positions. `Checkpoints` takes one as `data`."""

    _name: str
    """The name of the public function that makes this stream."""
    _for_next: Iterator[Batch] | None
    """The loop that calls of `next` drive."""
    _read_counts: Callable[[], dict[str, int]] = dict
    """Reads the integers in `Checkpoints.extra`.

    `Checkpoints` sets it, so that each loop can note what `extra` held when it began.
    """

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
        self._loops = {position.first_epoch: self._loop}
        """The latest loops, by their first epoch."""
        self._peeks = 0
        self._warns_if_empty = False

    def _begin_loop(self, is_by_next: bool) -> Iterator[Batch]:
        last, start = self._loop, self._next_start()
        if last.is_a_peek:
            self._handed_out -= last.handed_out
        self._peeks = self._peeks + last.handed_out if last.is_a_peek else 0
        if self._peeks == _MANY_PEEKS and last.handed_out:  # No error: a plot may want just that.
            warnings.warn(
                f"{_MANY_PEEKS} loops in a row have each taken only their first batch, so all got "
                "the same one. To take one batch after another, call next(batches).",
                stacklevel=3,
            )
        self._loop = Loop(start, start, start, is_by_next, counts=self._read_counts())
        return self._run(self._loop, self._batches(self._loop, last))

    def _run(self, loop: Loop, batches: Iterator[Batch]) -> Iterator[Batch]:
        try:
            for batch in batches:
                assert batch._ticket is not None
                _, loop.before, loop.after = batch._ticket
                loop.handed_out += 1
                self._handed_out += 1
                self._loop = self._loops[loop.after.first_epoch] = loop
                if len(self._loops) > _MOST_LOOPS:
                    del self._loops[next(iter(self._loops))]
                self._warns_if_empty = False
                yield batch
            loop.has_ended = True
        finally:
            loop.is_over = True
        if self._warns_if_empty:
            self._warns_if_empty = False
            warnings.warn(_EMPTY_LOOP, stacklevel=2)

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
        return {"kind": self._name, "position": position._asdict()}

    def _resume_at(self, position: Position, stored: Stored) -> None:
        """Makes the next loop begin at a checkpoint's position, as `_move_to` does."""
        self._move_to(position)
        self._loop.is_over = True
        # Where the stream counts the epochs, the script has no count that could have moved on.
        self._warns_if_empty = stored["position"]["epochs"] == 1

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
    def _loop_length(self, end: Position) -> int:
        """The number of batches in a whole loop of one epoch that ends at `end`."""

    @abc.abstractmethod
    def _after_break(self, loop: Loop) -> Position:
        """Where a loop begins that follows an unfinished one."""

    @abc.abstractmethod
    def _for_evaluation(self) -> Iterable[Batch]:
        """The batches of one whole loop, for `evaluate` and `predict`."""

    @abc.abstractmethod
    def _track(self) -> None:
        """From now on, keeps what `_stored` needs."""

    @abc.abstractmethod
    def _resume(self, stored: Stored | None, step: int) -> None:
        """Moves to the position of a checkpoint, which may have none. Every process calls it."""
