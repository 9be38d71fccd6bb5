"""Where in its data a training state stands.

A loop may have fetched a batch that no step has used yet, and a step may run inside the user's own
`jit`. So positions travel as arrays. Each batch carries a *ticket* with the positions before and
after it, and the step copies the one after it into the state's *record*.

The record also keeps the latest *jump*: a batch that did not begin where the state stood. Most
jumps are the user's choice, such as a skipped batch or a second dataset. `check_jump` refuses those
that are accidents. A record depends only on the batches that were used, so that a resumed run's
state is bit-identical to an undisturbed one's.
"""

import dataclasses
import enum
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Kind(enum.IntEnum):
    NONE = 0
    INDEXED = 1
    """A stream from `batches`. Its positions count examples."""
    SIZED_LOADER = 2
    """A loader of known length that begins afresh. Its positions count batches."""
    OTHER_LOADER = 3
    """A loader that the user may have moved on, unknown to dpjax."""


class Position(NamedTuple):
    """A place between two batches. The first five fields say which place, and the rest the loop."""

    kind: int = Kind.NONE
    length: int = 0
    """The number of examples or batches in an epoch, where that is known."""
    order: int = 0
    """One more than the seed of the shuffle, or 0 without one."""
    epoch: int = 0
    """The epoch's number, counted over all loops."""
    used: int = 0
    """How many of that epoch's examples or batches lie before it."""
    first_epoch: int = 0
    """The epoch with which its loop begins."""
    epochs: int = 1
    """The number of epochs in one loop."""
    follows_next: int = False
    """For the start of a loop, whether calls of `next` took the batches before it."""

    @property
    def place(self) -> tuple[int, ...]:
        return self[:_PLACE_FIELDS]

    @property
    def end_epoch(self) -> int:
        return self.first_epoch + self.epochs

    def in_next_loop(self) -> "Position":
        """Where the next loop begins. After a cut in `epochs`, a run may be in it already."""
        epoch, used = max((self.end_epoch, 0), (self.epoch, self.used))
        return self._replace(first_epoch=self.end_epoch, epoch=epoch, used=used, follows_next=False)


@dataclasses.dataclass(eq=False)
class Loop:
    """How far one loop over a stream has come."""

    start: Position
    before: Position
    after: Position
    """The position after the batch that was handed out last.

    `before` is the one before that batch.
    """
    is_by_next: bool = False
    """Whether calls of `next` on the stream drive it."""
    handed_out: int = 0
    trained: Position | None = None
    """The position after the last batch that a step was given, unchanged and outside `jit`."""
    has_ended: bool = False
    is_over: bool = False
    """Whether it has ended, or has been left."""
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    """The integers in `Checkpoints.extra` when it began."""

    @property
    def is_a_peek(self) -> bool:
        """Whether it has at most looked at its first batch."""
        return self.handed_out <= 1 and not (self.trained or self.has_ended or self.is_by_next)


class Ticket(NamedTuple):
    """The place of one batch in its stream."""

    loop: Loop
    before: Position
    after: Position


class Jump(NamedTuple):
    """A batch that began at `before`, given to a state that stood at `stood`."""

    stood: Position
    loop_start: Position
    before: Position


class Record(NamedTuple):
    """What `TrainState.position` holds."""

    latest: Position
    jump: Jump
    latest_step: int
    """The state's step when it reached `latest`. Batches without a ticket leave both behind."""
    jump_step: int
    """The state's step before the jump."""


_PLACE_FIELDS = 5
_WORDS = 2 * len(Position._fields)  # Devices may hold no 64-bit integers.
_EPOCH, _USED, _FIRST_EPOCH, _EPOCHS = (
    2 * Position._fields.index(name) for name in ("epoch", "used", "first_epoch", "epochs")
)
TICKET_WORDS = 3 * _WORDS
RECORD_WORDS = 4 * _WORDS + 2


def _words(*positions: Position) -> np.ndarray:
    return np.array(positions, "<u8").view("<u4").ravel()


def ticket_words(ticket: Ticket | None) -> np.ndarray:
    if ticket is None:
        return np.zeros(TICKET_WORDS, np.uint32)
    return _words(ticket.loop.start, ticket.before, ticket.after)


def record_at(position: Position, step: int) -> np.ndarray:
    """The words of a record without a jump."""
    words = np.zeros(RECORD_WORDS, np.uint32)
    words[:_WORDS], words[-2] = _words(position), step
    return words


def read_record(words: Any) -> Record:
    words = np.array(words, "<u4")
    latest, *jump = map(Position._make, words[:-2].view("<u8").reshape(4, -1).tolist())
    return Record(latest, Jump(*jump), *words[-2:].tolist())


def advanced(record: jax.Array, ticket: jax.Array, step: jax.Array) -> jax.Array:
    """The record after a step on a batch with these ticket words. `step` is the one before."""
    loop_start, before, after = ticket.reshape(3, _WORDS)
    latest, step = record[:_WORDS], step.astype(jnp.uint32)[None]

    def is_at(position: jax.Array) -> jax.Array:
        return (position == latest)[: 2 * _PLACE_FIELDS].all()

    as_before = jnp.concatenate([after, record[_WORDS:-2], step + 1, record[-1:]])
    with_jump = jnp.concatenate([after, latest, loop_start, before, step + 1, step])
    # Several steps on one batch must not hide an earlier jump. But a run that is saved after its
    # very first batch, and begins again, shows no other.
    is_first_batch = (record[_WORDS] == Kind.NONE.value) & (before[_USED] == 0)
    # A new stream for each epoch must not hide an earlier jump either.
    is_at_end = (latest[_EPOCH] == latest[_FIRST_EPOCH] + latest[_EPOCHS]) & (latest[_USED] == 0)
    is_next_loop = is_at_end & (latest[0] != Kind.NONE.value) & (before[_USED] == 0)
    goes_on = is_at(before) | (is_at(after) & ~is_first_batch) | is_next_loop
    new = jnp.where(goes_on, as_before, with_jump)
    return jnp.where(after[0] == Kind.NONE.value, record, new)


_FORGET = "first set state = dataclasses.replace(state, position=None)"


def check_jump(jump: Jump, is_resumed: bool) -> None:
    """Refuses a jump that a resume or a look at the data has made by accident."""
    stood, loop_start, before = jump
    is_same_data = (stood.kind, stood.length) == (before.kind, before.length)
    if is_same_data and any(_goes_on(stood, position) for position in (loop_start, before)):
        return
    is_after_next = loop_start.follows_next and loop_start.place == before.place
    if is_after_next and (is_same_data or stood.kind == Kind.NONE):
        raise ValueError(
            "next(batches) took a batch that this state was not trained on, and the loop went on "
            "after it. To look at a batch and keep it, call next(iter(batches)). To leave it out "
            f"on purpose, {_FORGET}."
        )
    if not (is_resumed and is_same_data):
        return
    if stood.kind == Kind.OTHER_LOADER:
        warnings.warn(
            f"the checkpoint was saved after {stood.used} batches of a loader's epoch, and dpjax "
            "has not moved this loader there. Unless you have, examples are repeated. Pass the "
            "batches to Checkpoints as data=.",
            stacklevel=4,
        )
        return
    fix = (
        "Pass the batches to Checkpoints as data=, and make the training loop the first loop over "
        "them after restore."
        if stood.kind == Kind.INDEXED
        else "Pass the batches to Checkpoints as data=, from a loader with a state, such as "
        "Grain's or torchdata's StatefulDataLoader."
    )
    raise ValueError(
        f"the checkpoint was saved {_described(stood)}, and the data goes on {_described(before)}, "
        f"so examples would be repeated or skipped. {fix} If this is other data, or meant to begin "
        f"again, {_FORGET}."
    )


def _goes_on(stood: Position, position: Position) -> bool:
    """Whether data that begins at `position` uses each example of the epoch of `stood` once."""
    if stood.place == position.place:
        return True
    if stood.kind == Kind.SIZED_LOADER and stood.used >= stood.length:
        stood = stood._replace(epoch=stood.epoch + 1, used=0)
    if stood.used:
        return stood.used == position.used and not (stood.order or position.order)
    # Between two epochs any order will do, but the same loop must not do its epochs again.
    is_within_loop = stood.epoch < stood.end_epoch and stood.epochs == position.epochs
    done, done_here = (x.epoch - x.first_epoch for x in (stood, position))
    return not position.used and (done == done_here or not is_within_loop)


def _described(position: Position) -> str:
    unit = "examples" if position.kind == Kind.INDEXED else "batches"
    order = f", shuffled with seed {position.order - 1}" if position.order else ""
    return f"after {position.used} of the {position.length} {unit} of epoch {position.epoch}{order}"
