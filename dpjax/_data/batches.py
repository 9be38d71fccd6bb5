"""Global batches from a dataset that every process can read.

A run must see the same examples on any number of devices, also when it resumes on another number or
with another batch size. So each epoch's order depends only on the seed and the epoch, and a
*position* counts examples. Each process computes all ids, and reads the rows that fall on its own
devices. The processes check once that they have the same data and arguments, and need no
communication after that.
"""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from dpjax._core.checks import MOST_EPOCHS, MOST_ROWS, check_count, check_flag, narrow
from dpjax._core.trees import PyTree, differences, listing, map_named, named_leaves
from dpjax._data import datasets, same_dataset
from dpjax._data.batch import Batch, place, split_count
from dpjax._data.positions import Kind, Loop, Position, Ticket
from dpjax._data.prefetch import ReadAhead
from dpjax._data.stream import Stored, Stream
from dpjax._host.exchange import agree, exchange
from dpjax._host.objects import Segments, decode, encode
from dpjax._runtime.mesh import data_mesh, owners
from dpjax._runtime.world import init


@dataclasses.dataclass(frozen=True)
class _Epochs:
    """Where each batch begins."""

    rows: int
    batch_size: int
    drop_remainder: bool
    seed: int | None
    """The seed of the shuffle, or None if the epochs are not shuffled."""

    def starts(self, used: int = 0) -> range:
        """Where an epoch's batches begin, after `used` examples."""
        shortest = self.batch_size if self.drop_remainder else 1
        return range(used, self.rows - shortest + 1, self.batch_size)

    def after(self, batches: int, epochs: int) -> Position:
        epoch, index = divmod(batches, len(self.starts()))
        used = index * self.batch_size
        return Position(Kind.INDEXED, self.rows, order_of(self.seed), epoch, used, epochs=epochs)

    def following(self, position: Position) -> Iterator[Position]:
        """The positions at which the batches of a loop begin, from `position` on."""
        for epoch in range(position.epoch, position.end_epoch):
            for start in self.starts(position.used if epoch == position.epoch else 0):
                yield position._replace(epoch=epoch, used=start, follows_next=False)

    def left(self, position: Position) -> int:
        later = position.end_epoch - position.epoch - 1
        return len(self.starts(position.used)) + later * len(self.starts()) if later >= 0 else 0

    def end_of(self, start: Position) -> Position:
        if self.starts(end := start.used + self.batch_size):
            return start._replace(used=end)
        return start._replace(epoch=start.epoch + 1, used=0)


def order_of(seed: int | None) -> int:
    return 0 if seed is None else seed % (2**64 - 1) + 1


class Batches(Stream):
    """A known number of batches. Each loop over it is whole, and has an order of its own."""

    _name = "batches"

    def __init__(self, read: datasets.Read, epochs: _Epochs, start: Position, mesh: Mesh) -> None:
        self._epochs, self._start, self._mesh = epochs, start, mesh
        self._per_device = -(-epochs.batch_size // mesh.size)
        self._rows_at = _row_reader(read, epochs, np.repeat(owners(mesh), self._per_device))
        first = next(epochs.following(start), start._replace(epoch=0, used=0))
        self._like = _agree_on_rows(lambda: self._rows_at(first.epoch, first.used))
        self._move_to(start)

    def __len__(self) -> int:
        """The number of batches in the next loop.

        With `start=`, it stays the first loop's until a second begins.
        """
        is_first = self._loop.start == self._start and not self._loop.is_by_next
        return self._epochs.left(self._start if is_first else self._next_start())

    def _batches(self, loop: Loop, last: Loop) -> Iterator[Batch]:
        if (
            last.has_ended
            and last.start == self._start
            and 0 < last.start.epochs <= last.start.epoch
        ):
            raise ValueError(
                "start= has skipped a whole loop, and this is a second loop, so it is not known "
                "how many your own count of epochs has skipped. Pass the batches to Checkpoints "
                "as data=, in place of start=."
            )
        loaded = (self._load(loop, start) for start in self._epochs.following(loop.start))
        ahead = ReadAhead()
        for _ in range(self._epochs.left(loop.start)):
            yield ahead.next(lambda: next(loaded, None))

    def _loop_length(self, end: Position) -> int:
        return len(self._epochs.starts())

    def _after_break(self, loop: Loop) -> Position:
        return loop.start.in_next_loop()

    def _for_evaluation(self) -> "Batches":
        other = copy.copy(self)
        other._move_to(self._start)
        return other

    def _load(self, loop: Loop, start: Position) -> Batch:
        rows = map_named(_conform, self._rows_at(start.epoch, start.used), "data", self._like)
        count = min(self._epochs.batch_size, self._epochs.rows - start.used)
        real = split_count(count, self._per_device, self._mesh.size)
        ticket = Ticket(loop, start, self._epochs.end_of(start))
        return place(
            rows, self._mesh, self._per_device, real, known=True, ticket=ticket, by_rank=False
        )

    def _track(self) -> None:
        """Does nothing, since a position alone is enough to resume from."""

    def _resume(self, stored: Stored | None, step: int) -> None:
        if stored is None:
            if step:
                warnings.warn(
                    f"the checkpoint has no position, so the data goes on after {step} batches of "
                    f"{self._epochs.batch_size}, one for each step.",
                    stacklevel=4,
                )
            return self._move_to(self._epochs.after(step, self._start.epochs))
        position = self._saved_position(stored)
        if wrong := differences(*(_terms(x, position.used > 0) for x in (position, self._start))):
            lines = [f"{name}: {was} in the checkpoint, {now} here" for name, was, now in wrong]
            raise ValueError(
                f"the checkpoint's position is in other data:{listing(lines)}Use the same dataset, "
                "shuffle and seed. To go on with other data, restore through a Checkpoints without "
                "data=."
            )
        position = position._replace(order=self._start.order)
        is_over = not self._epochs.left(position) and stored["count_has_moved_on"]
        return self._resume_at(position.in_next_loop() if is_over else position, stored)


def _terms(position: Position, is_within_epoch: bool) -> dict[str, str]:
    seed = {"seed": str(position.order - 1 if position.order else None)}
    return {"rows": str(position.length)} | (seed if is_within_epoch else {})


def batches(
    data: Any,
    batch_size: int,
    *,
    epochs: int = 1,
    shuffle: bool = False,
    seed: int = 0,
    drop_remainder: bool = False,
    start: int = 0,
    mesh: Mesh | None = None,
) -> Batches:
    """Batches of `batch_size` rows over all devices, read ahead in a thread.

    The order is the same for every number of devices, and each process reads only its own rows.
    An epoch's short last batch is padded to the shape of the others. Each loop over the result is
    whole, and with `shuffle` newly shuffled.

    Args:
        data: The whole dataset, the same on every process: a pytree of arrays, or a source with
            `len(data)` and `data[i]`, such as a list of dicts or a Grain or PyTorch dataset.
        batch_size: The global number of rows in a batch.
        epochs: The number of passes over the data in each loop.
        shuffle: Whether each epoch has a random order, drawn from `seed`.
        seed: The same on every process.
        drop_remainder: Whether to leave out each epoch's short last batch.
        start: The number of batches already used, which the first loop skips without reading them.
            To resume a run, pass the result to `Checkpoints` as `data` instead.
        mesh: The devices to use, if not all of the job's.

    Example:
        >>> [int(batch.mask.sum()) for batch in dpjax.batches({"x": np.ones(10)}, 4)]
        [4, 4, 2]
    """
    mesh = data_mesh(mesh)
    length = 0
    read: datasets.Read

    def prepare() -> dict[str, str]:
        nonlocal length, read
        check_count("batch_size", batch_size, most=MOST_ROWS)
        flags = {"shuffle": shuffle, "drop_remainder": drop_remainder}
        flags = {name: check_flag(name, value) for name, value in flags.items()}
        counts = {"epochs": epochs, "start": start, "seed": seed if shuffle else 0}
        counts = {name: check_count(name, value, 0) for name, value in counts.items()}
        check_count("epochs", epochs, 0, most=MOST_EPOCHS)
        length, read = datasets.opened(data)
        if length == 0:
            raise ValueError("the dataset is empty. Pass data with at least one row.")
        if drop_remainder and length < batch_size:
            raise ValueError(
                f"the dataset's {length} rows do not fill one batch of {batch_size}. "
                "Lower batch_size, or set drop_remainder=False."
            )
        terms = {"call": "batches", "rows": length, "batch_size": batch_size, **counts, **flags}
        return {name: str(value) for name, value in terms.items()}

    agree(prepare, same_dataset.SAME_DATA)
    if init().size > 1:
        same_dataset.require_same_rows(data, length, read)
    order = int(seed) if shuffle else None
    plan = _Epochs(length, int(batch_size), bool(drop_remainder), order)
    return Batches(read, plan, plan.after(int(start), int(epochs)), mesh)


def _row_reader(
    read: datasets.Read, epochs: _Epochs, row_owners: np.ndarray
) -> Callable[[int, int], PyTree]:
    """A function that reads this process's rows of a batch, from its epoch and first example."""
    mine = np.flatnonzero(row_owners == init().rank)

    @functools.lru_cache(maxsize=1)
    def order(seed: int, epoch: int) -> np.ndarray:
        # RandomState's stream is frozen across NumPy versions, so that a resumed run repeats it.
        return np.random.RandomState([*divmod(seed % 2**64, 2**32), epoch]).permutation(epochs.rows)

    @functools.lru_cache(maxsize=1)
    def rows_at(epoch: int, start: int) -> PyTree:
        ids = np.arange(start, min(epochs.rows, start + epochs.batch_size))
        ids = ids if epochs.seed is None else order(epochs.seed, epoch)[ids]
        own = ids[mine[mine < len(ids)]]
        return read(own if len(own) else ids[:1])  # Padding needs a real row to copy.

    return rows_at


def _agree_on_rows(first: Callable[[], PyTree]) -> PyTree:
    """Empty arrays with the row shapes and dtypes that all processes' batches will have."""

    def prepare() -> tuple[dict[str, str], Segments]:
        empty = jax.tree.map(lambda x: x[:0], first())
        shapes = {name: f"rows of {x.shape[1:]}" for name, x in named_leaves(empty, "data").items()}
        return shapes, encode(jax.tree.leaves(empty))

    everyone = map(decode, exchange(prepare, advice="Pad the examples to one shape."))
    # Concatenating promotes dtypes that differ between processes.
    like = jax.tree.structure(first()).unflatten(map(np.concatenate, zip(*everyone, strict=True)))
    return map_named(narrow, like, "data")


def _conform(name: str, x: np.ndarray, like: np.ndarray) -> np.ndarray:
    """`x` in the first batch's dtype, so that the step need not compile again."""
    x = narrow(name, x)
    if x.shape[1:] != like.shape[1:] or not np.can_cast(x.dtype, like.dtype, "same_kind"):
        raise ValueError(
            f"{name} has rows of {x.dtype}{list(x.shape[1:])}, and in the first batch it had "
            f"{like.dtype}{list(like.shape[1:])}. Give all examples one dtype and one shape."
        )
    cast = x.astype(like.dtype, copy=False)
    if x.dtype != like.dtype and like.dtype.kind in "iu" and (cast != x).any():
        raise ValueError(
            f"{name} has outgrown the first batch's {like.dtype}. Use one dtype throughout."
        )
    return cast
