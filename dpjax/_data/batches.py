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
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from dpjax._core.checks import MOST_ROWS, check_count, narrow
from dpjax._core.trees import PyTree, differences, listing, map_named, named_leaves
from dpjax._data import datasets, positions
from dpjax._data.batch import Batch, place, split_count
from dpjax._data.prefetch import ReadAhead
from dpjax._host.exchange import Segments, agree, exchange
from dpjax._host.objects import decode, encode
from dpjax._runtime.mesh import data_mesh, owners
from dpjax._runtime.world import init


class _Position(NamedTuple):
    epoch: int
    examples: int
    """How many of that epoch's have been used."""


@dataclasses.dataclass(frozen=True)
class _Epochs:
    """Where each batch begins."""

    rows: int
    batch_size: int
    count: int
    drop_remainder: bool
    seed: int | None
    """None unless they are shuffled."""

    def starts(self, used: int = 0) -> range:
        """Of an epoch's batches, after `used` examples."""
        shortest = self.batch_size if self.drop_remainder else 1
        return range(used, self.rows - shortest + 1, self.batch_size)

    def after(self, batches: int) -> _Position:
        epoch, index = divmod(batches, len(self.starts()))
        return _Position(epoch, index * self.batch_size)

    def following(self, position: _Position) -> Iterator[_Position]:
        for epoch in range(position.epoch, self.count):
            for start in self.starts(position.examples if epoch == position.epoch else 0):
                yield _Position(epoch, start)

    def left(self, position: _Position) -> int:
        later = self.count - position.epoch - 1
        return len(self.starts(position.examples)) + later * len(self.starts()) if later >= 0 else 0

    def end_of(self, start: _Position) -> _Position:
        end = start.examples + self.batch_size
        return _Position(start.epoch, end) if end < self.rows else _Position(start.epoch + 1, 0)


class Batches(positions.Stream):
    """A known number of batches. Each loop starts afresh, or where `next` has just left off."""

    def __init__(self, read: datasets.Read, epochs: _Epochs, start: _Position, mesh: Mesh) -> None:
        self._epochs, self._start, self._mesh = epochs, start, mesh
        self._per_device = -(-epochs.batch_size // mesh.size)
        self._rows_at = _row_reader(read, epochs, np.repeat(owners(mesh), self._per_device))
        self._cursor = positions.Cursor(start, {"rows": epochs.rows, "size": epochs.batch_size})
        self._like: PyTree = None
        self._begun: Iterator[Batch] | None = None
        self._has_resumed_at_end = False
        self._begin_at(start)

    def __len__(self) -> int:
        return self._epochs.left(self._next_start)

    def __iter__(self) -> Iterator[Batch]:
        begun, self._begun = self._begun, None
        return begun or self._loop(self._next_start)

    def __next__(self) -> Batch:
        self._begun = iter(self)
        return next(self._begun)

    def _begin_at(self, position: _Position) -> None:
        """For the next loop."""
        self._next_start = position
        self._begun = None
        self._cursor.move_to(position)
        if self._like is None and (first := next(self._epochs.following(position), None)):
            self._like = _agree_on_rows(lambda: self._rows_at(first))

    def _loop(self, start: _Position) -> Iterator[Batch]:
        if self._has_resumed_at_end and start == self._start:
            self._has_resumed_at_end = False
            warnings.warn(
                "the checkpoint is from the end of a loop over these batches, so the first loop "
                "after restore was empty. If your own count of epochs had moved on, one has been "
                "skipped. Give batches epochs=, which the position counts, and loop once.",
                stacklevel=2,
            )
        self._cursor.begin_loop(start)
        loaded, ahead = map(self._load, self._epochs.following(start)), ReadAhead()
        for position in self._epochs.following(start):
            batch = ahead.next(lambda: next(loaded, None))
            yield self._cursor.hand_out(batch, self._epochs.end_of(position))
            # Not earlier, or a look at the first batch would lose a restored position.
            self._next_start = self._start
        self._next_start = self._start

    def _for_evaluation(self) -> "Batches":
        if not self._is_tracked:
            return self
        other = copy.copy(self)
        other._cursor, other._has_resumed_at_end = positions.Cursor(self._start), False
        other._begin_at(self._start)
        return other

    def _load(self, start: _Position) -> Batch:
        rows = map_named(_conform, self._rows_at(start), "data", self._like)
        count = min(self._epochs.batch_size, self._epochs.rows - start.examples)
        real = split_count(count, self._per_device, self._mesh.size)
        return place(rows, self._mesh, self._per_device, real, known=True)

    def _stored(self, position: _Position) -> dict[str, Any]:
        order = {"rows": self._epochs.rows, "seed": self._epochs.seed}
        return {"kind": "batches", **order, **position._asdict()}

    def _resume(self, stored: dict[str, Any] | None, step: int) -> None:
        if stored is None:
            if step:
                warnings.warn(
                    f"the checkpoint was saved without data=, so the data goes on after {step} "
                    f"batches of {self._epochs.batch_size}, one for each step.",
                    stacklevel=4,
                )
            return self._begin_at(self._epochs.after(step))
        positions.require_kind(stored, "batches")
        names = ["rows", "seed"] if stored["examples"] else ["rows"]
        own = self._stored(self._start)
        if wrong := differences(*({k: str(x[k]) for k in names} for x in (stored, own))):
            lines = [f"{name}: {was} in the checkpoint, {now} here" for name, was, now in wrong]
            raise ValueError(
                f"the checkpoint's position is in other data:{listing(lines)}Use the same dataset, "
                "shuffle and seed. To go on with other data, restore through a Checkpoints without "
                "data=."
            )
        self._begin_at(_Position(stored["epoch"], stored["examples"]))
        self._has_resumed_at_end = len(self) == 0 < self._epochs.left(self._start)
        return None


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
    An epoch's short last batch is padded to the shape of the others.

    Args:
        data: The whole dataset, the same on every process: a pytree of arrays, or a source with
            `len(data)` and `data[i]`, such as a list of dicts or a Grain or PyTorch dataset.
        batch_size: The global number of rows in a batch.
        epochs: The number of passes over the data.
        shuffle: Whether each epoch has a random order, drawn from `seed`.
        seed: The same on every process.
        drop_remainder: Whether to leave out each epoch's short last batch.
        start: The number of batches already used. They are skipped without being read. To resume a
            run, pass the result to `Checkpoints` as `data` instead.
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
        counts = {"epochs": epochs, "start": start, "seed": seed if shuffle else 0}
        counts = {name: check_count(name, value, 0) for name, value in counts.items()}
        length, read = datasets.opened(data)
        if length == 0:
            raise ValueError("the dataset is empty. Pass data with at least one row.")
        if drop_remainder and length < batch_size:
            raise ValueError(
                f"the dataset's {length} rows do not fill one batch of {batch_size}. "
                "Lower batch_size, or set drop_remainder=False."
            )
        terms = {"call": "batches", "rows": length, "batch_size": batch_size, **counts}
        terms |= {"shuffle": shuffle, "drop_remainder": drop_remainder}
        return {name: str(value) for name, value in terms.items()}

    agree(prepare, datasets.SAME_DATA)
    if init().size > 1:
        datasets.require_same_rows(data, length, read)
    saved = positions.restored_batching.get(int(start))
    if start and saved and saved["rows"] == length and saved["size"] != batch_size:
        warnings.warn(
            f"the run was saved with batches of {saved['size']}, and start={start} counts batches "
            f"of {batch_size}, so examples are skipped or repeated. Checkpoints(data=...) keeps "
            "the position when the batch size changes.",
            stacklevel=2,
        )
    order = int(seed) if shuffle else None
    plan = _Epochs(length, int(batch_size), int(epochs), drop_remainder, order)
    return Batches(read, plan, plan.after(int(start)), mesh)


def _row_reader(
    read: datasets.Read, epochs: _Epochs, row_owners: np.ndarray
) -> Callable[[_Position], PyTree]:
    """A function that reads this process's rows of the batch that begins at a position."""
    mine = np.flatnonzero(row_owners == init().rank)

    @functools.lru_cache(maxsize=1)
    def order(seed: int, epoch: int) -> np.ndarray:
        # RandomState's stream is frozen across NumPy versions, so that a resumed run repeats it.
        return np.random.RandomState([*divmod(seed % 2**64, 2**32), epoch]).permutation(epochs.rows)

    @functools.lru_cache(maxsize=1)
    def rows_at(start: _Position) -> PyTree:
        ids = np.arange(start.examples, min(epochs.rows, start.examples + epochs.batch_size))
        ids = ids if epochs.seed is None else order(epochs.seed, start.epoch)[ids]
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
