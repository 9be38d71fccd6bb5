"""Global batches from each process's own loader."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from jax.sharding import Mesh

from dpjax import host
from dpjax._core.checks import MOST_EPOCHS, MOST_ROWS, check_count
from dpjax._core.trees import PyTree
from dpjax._data import torch_samplers
from dpjax._data.batch import Batch, ticket_of
from dpjax._data.lengths import Padder, padder_for
from dpjax._data.loader import Loader
from dpjax._data.loader_states import from_json, to_json
from dpjax._data.positions import Kind, Loop, Position, Ticket
from dpjax._data.same_rows import SAME_ROWS, SameRows
from dpjax._data.shard import RowCounts, shard_together
from dpjax._data.stream import Stored, Stream
from dpjax._host.exchange import agree, exchange
from dpjax._host.objects import decode, encode
from dpjax._runtime.mesh import data_mesh
from dpjax._runtime.world import init

_MOST_READ_AHEAD = 128
"""How many batches a loop may be ahead of the state that it saves."""
_USED_UP = (
    "these batches are used up, since their iterator or generator can be read only once. Pass "
    "shard_batches the loader that it came from, or a new generator for each pass."
)


class ShardBatches(Stream):
    """What `shard_batches` returns. A loop goes on where an unfinished one has left off."""

    _name = "shard_batches"

    def __init__(
        self, loader: Loader, start: Position, size: int | None, padder: Padder | None, mesh: Mesh
    ) -> None:
        self._loader, self._size, self._padder, self._mesh = loader, size, padder, mesh
        self._sizes: RowCounts = {}
        self._same_rows = SameRows(by_row=True)
        self._loader_state: Any = None
        """The loader's state as JSON, after its latest batch.

        It is None unless checkpoints need it.
        """
        self._snapshots: dict[tuple[int, int], Any] = {}
        """By epoch and batch, what this process needs to go on from each recent position."""
        self._epoch = start.epoch
        """The epoch that the loader is in."""
        self._move_to(start)
        self._rewind(start)

    def _move_to(self, position: Position) -> None:
        super()._move_to(position)
        self._last_batch: Batch | None = None
        self._reached = position
        """The position after the latest batch that was read."""
        self._skips_finished_loop = False

    def _rewind(self, position: Position) -> None:
        # With one epoch in each loop, the script may call `set_epoch` itself.
        is_counted = position.epochs > 1 or (
            position.epoch > 0 and not self._loader.epoch_was_set()
        )
        self._epoch = position.epoch
        self._loader.rewind(position.epoch if is_counted else None, position.used)

    def _batches(self, loop: Loop, last: Loop) -> Iterator[Batch]:
        if last.handed_out and not (last.is_a_peek or last.has_ended or last.is_by_next):
            # If the `break` came after the last batch, this loop must not be empty.
            self._skips_finished_loop = last.is_over and not self._loader.is_iterator
        # A loop inside this one may have gone on into the next epoch.
        while self._reached.first_epoch <= loop.start.first_epoch:
            self._last_batch = batch = self._looked_at(loop) or self._read_batch(loop)
            if batch is None:
                return
            self._skips_finished_loop = False
            yield batch

    def _looked_at(self, loop: Loop) -> Batch | None:
        """The latest batch, if another loop has only looked at it."""
        ticket = ticket_of(self._last_batch)
        if ticket is None or ticket.after == loop.after or not ticket.loop.is_a_peek:
            return None
        batch = copy.copy(self._last_batch)
        vars(batch)["_ticket"] = ticket._replace(loop=loop)
        return batch

    def _read_batch(self, loop: Loop) -> Batch | None:
        """The batch after `loop.after`, from the next epoch if need be. None at the loop's end."""
        position = max(loop.after, self._reached, key=_order)._replace(follows_next=False)
        while position.epoch < position.end_epoch or self._skips_finished_loop:
            if position.epoch >= position.end_epoch:
                loop.start = position = position.in_next_loop()
                self._skips_finished_loop = False
            if position.epoch != self._epoch:
                self._rewind(position)
            ticket = Ticket(loop, self._reached, position._replace(used=position.used + 1))
            padding = self._size, self._sizes, self._padder
            if batch := shard_together(self._read, self._mesh, *padding, self._same_rows, ticket):
                self._reached = ticket.after
                self._take_snapshot(ticket.after)
                return batch
            self._same_rows.compare_passes()
            if not position.used:  # A whole pass had no batch, so no later one is tried.
                had_batches = bool(self._sizes)
                if had_batches or not self._loader.may_begin_at_its_end:
                    raise ValueError(_USED_UP)
                break
            position = position._replace(epoch=position.epoch + 1, used=0)
        return None

    def _read(self) -> PyTree | None:
        # The state after the loader's end is not kept, since some loaders start again from it.
        if (rows := self._loader.read()) is not None and self._loader_state is not None:
            self._loader_state = to_json(self._loader.state())
        return rows

    def _loop_length(self, end: Position) -> int:
        return end.used

    def _after_break(self, loop: Loop) -> Position:
        return loop.after

    def _for_evaluation(self) -> Iterable[Batch]:
        loop = self._loop
        if loop.is_by_next and loop.handed_out == 1 and not loop.trained:
            loop.is_by_next = False
        if used := self._next_start().used:
            raise ValueError(
                f"{used} of these batches have been taken already, so the result would leave their "
                "rows out. Pass a new dpjax.shard_batches(loader)."
            )
        return self

    def _track(self) -> None:
        if self._loader_state is None:
            self._loader_state = to_json(self._loader.state())
            self._take_snapshot(self._loop.after)

    def _take_snapshot(self, position: Position) -> None:
        if self._loader_state is None:
            return
        # Padding depends on earlier batches, so their shapes are a part of the position.
        shapes = to_json([self._sizes, self._padder.seen if self._padder else {}])
        self._snapshots[position.epoch, position.used] = [self._loader_state, *shapes]
        if len(self._snapshots) > _MOST_READ_AHEAD + 1:
            del self._snapshots[next(iter(self._snapshots))]

    def _stored(self, position: Position) -> Stored:
        if (key := (position.epoch, position.used)) not in self._snapshots:
            raise ValueError(
                "the loader's state at this state's position is not known. Open Checkpoints before "
                "the loop, loop over the object that it has as data=, and read at most "
                f"{_MOST_READ_AHEAD} batches ahead of the step."
            )
        everyone = host.gather_object(self._snapshots[key])
        return super()._stored(position) | {"devices": self._mesh.size, "processes": everyone}

    def _resume(self, stored: Stored | None, step: int) -> None:
        if stored is None:
            if step:
                message = "the checkpoint was saved without data=, so the loader starts afresh."
                warnings.warn(message, stacklevel=4)
            return
        own = self._loop.start
        position = self._saved_position(stored)._replace(kind=own.kind, length=own.length)
        if (saved := len(stored["processes"])) != init().size:
            raise ValueError(
                f"the checkpoint has the positions of {saved} processes' loaders, and this job has "
                f"{init().size}, so their shares no longer fit. Run {saved}, or restore through a "
                "Checkpoints without data=. dpjax.batches resumes on any number."
            )

        def move() -> dict[str, str]:
            snapshot = stored["processes"][init().rank]
            state, sizes, lengths = from_json(snapshot)
            self._resume_at(position, stored)
            self._rewind(position)
            self._loader.set_state(state)
            self._loader_state, self._snapshots = snapshot[0], {}
            self._sizes = sizes if stored["devices"] == self._mesh.size else {}
            if self._padder:
                self._padder.seen = lengths
            self._take_snapshot(position)
            return {"call": "Checkpoints.restore"}

        agree(move, "")
        # Only reading shows whether the loop has a batch left.
        self._skips_finished_loop = stored["count_has_moved_on"]


def _order(position: Position) -> tuple[int, int]:
    return position.epoch, position.used


def shard_batches(
    iterable: Iterable[PyTree],
    *,
    epochs: int = 1,
    size: int | None = None,
    pad: PyTree = None,
    pad_side: Literal["right", "left"] = "right",
    mesh: Mesh | None = None,
) -> Iterator[Batch]:
    """`Batch`es from this process's own loader. Every process calls it.

    A process whose loader ends early contributes no rows until all have ended, so nothing is
    dropped and nobody waits for ever. Each loop over the result reads the loader anew, except
    that it goes on where an unfinished loop has left off.

    Args:
        iterable: Pytrees of arrays or tensors: a Grain or PyTorch loader, or a generator.
        epochs: The number of passes in each loop. One begins when all have ended the last.
        size: The most rows in any batch of any process. By default short batches are padded to an
            earlier size, and a larger one compiles anew.
        pad: A fill value for sequences of any length, or a pytree prefix of them, in which None
            or a missing key leaves a leaf alone. Further axes are padded to the longest on any
            process. Those that vary are rounded up, so that few shapes compile.
        pad_side: "left" puts the fill before the values.
        mesh: The devices to use, if not all of the job's.

    Example:
        >>> loader = ({"x": np.ones(n)} for n in (4, 4, 1))
        >>> [int(batch.mask.sum()) for batch in dpjax.shard_batches(loader)]
        [4, 4, 1]
    """
    size = None if size is None else check_count("size", size, most=MOST_ROWS)
    if not (isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")):
        raise TypeError(f"iterable is a {type(iterable).__name__}. Pass a loader or a generator.")
    if check_count("epochs", epochs, 0, MOST_EPOCHS) > 1 and isinstance(iterable, Iterator):
        raise ValueError(
            f"a {type(iterable).__name__} can be read only once, and epochs={epochs}. Pass the "
            "loader or dataset that it came from."
        )
    padder, loader = padder_for(pad, pad_side, single_batch=False), Loader(iterable)

    def describe() -> tuple[dict[str, str], Any]:
        dataset = torch_samplers.whole_dataset_checksum(iterable) if init().size > 1 else None
        return {"call": "shard_batches", "epochs": str(epochs)}, encode((loader.length(), dataset))

    lengths, datasets = zip(*map(decode, exchange(describe)), strict=True)
    if datasets[0] and len(set(datasets)) == 1:
        raise ValueError(SAME_ROWS)
    is_sized = None not in lengths
    kind, length = (Kind.SIZED_LOADER, max(lengths)) if is_sized else (Kind.OTHER_LOADER, 0)
    start = Position(kind, length, epochs=int(epochs))
    return ShardBatches(loader, start, size, padder, data_mesh(mesh))
