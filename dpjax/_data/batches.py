"""Global batches from a dataset that every process can read.

A run must see the same batches on any number of devices, also when it resumes on another number. So
a batch's row *ids* depend only on the seed and on the batch's *number*, counted over all epochs.
Each process computes all ids, and reads the rows that fall on its own devices. The processes check
once that they have the same data and arguments, and need no communication after that.

The dataset is a pytree of arrays, or a *source*: anything with `len(data)` and `data[i]`.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from dpjax._core.agreement import checksum
from dpjax._core.checks import check_count, narrow
from dpjax._core.trees import PyTree, map_named, named_leaves
from dpjax._data.batch import Batch, place, split_count
from dpjax._data.prefetch import prefetched
from dpjax._data.rows import as_arrays, count_rows
from dpjax._host.exchange import Segments, agree, exchange
from dpjax._host.objects import decode, encode
from dpjax._runtime.mesh import data_mesh, owners
from dpjax._runtime.world import init

_SAMPLED_ROWS = 16
_SAME_DATA = (
    "Give batches the whole dataset and the same arguments on every process. For data that each "
    "process loads for itself, use shard_batches."
)


class Batches:
    """A known number of batches. Each loop starts afresh, or where `next` has just left off."""

    def __init__(self, start: Callable[[], Iterator[Batch]], length: int) -> None:
        self._start, self._length = start, length
        self._begun: Iterator[Batch] | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        begun, self._begun = self._begun, None
        return begun or self._start()

    def __next__(self) -> Batch:
        self._begun = iter(self)
        return next(self._begun)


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
        start: The number of batches already used. They are skipped without being read.
        mesh: The devices to use, if not all of the job's.

    Example:
        >>> [int(batch.mask.sum()) for batch in dpjax.batches({"x": np.ones(10)}, 4)]
        [4, 4, 2]
    """
    mesh = data_mesh(mesh)
    length = 0
    read: Callable[[np.ndarray], PyTree]

    def prepare() -> dict[str, str]:
        nonlocal length, read
        check_count("batch_size", batch_size)
        counts = {"epochs": epochs, "start": start, "seed": seed if shuffle else 0}
        counts = {name: check_count(name, value, 0) for name, value in counts.items()}
        length, read = _open(data)
        if length == 0:
            raise ValueError("the dataset is empty. Pass data with at least one row.")
        if drop_remainder and length < batch_size:
            raise ValueError(
                f"the dataset's {length} rows do not fill one batch of {batch_size}. "
                "Lower batch_size, or set drop_remainder=False."
            )
        terms = {"call": "batches", "rows": length, "batch_size": batch_size, **counts}
        terms |= {"shuffle": shuffle, "drop_remainder": drop_remainder}
        if init().size > 1 and not _is_source(data):  # A source's rows may be random.
            sample = read(np.linspace(0, length - 1, _SAMPLED_ROWS).astype(int))
            for name, x in named_leaves(sample, "data").items():
                terms[name] = f"rows with checksum {checksum(x.tobytes())}"
        return {name: str(value) for name, value in terms.items()}

    agree(prepare, _SAME_DATA)
    per_epoch = length // batch_size if drop_remainder else -(-length // batch_size)
    per_device = -(-batch_size // mesh.size)
    mine = np.flatnonzero(np.repeat(owners(mesh), per_device) == init().rank)

    @functools.lru_cache(maxsize=1)
    def order(epoch: int) -> np.ndarray:
        # RandomState's stream is frozen across NumPy versions, so that a resumed run repeats it.
        return np.random.RandomState([*divmod(int(seed) % 2**64, 2**32), epoch]).permutation(length)

    @functools.lru_cache(maxsize=1)
    def ids_of(number: int) -> np.ndarray:
        epoch, index = divmod(number, per_epoch)
        ids = np.arange(index * batch_size, min(length, (index + 1) * batch_size))
        return order(epoch)[ids] if shuffle else ids

    @functools.lru_cache(maxsize=1)
    def rows_of(number: int) -> PyTree:
        ids = ids_of(number)
        own = ids[mine[mine < len(ids)]]
        return read(own if len(own) else ids[:1])  # Padding needs a real row to copy.

    def load(number: int) -> Batch:
        rows = map_named(_conform, rows_of(number), "data", like)
        real = split_count(len(ids_of(number)), per_device, mesh.size)
        return place(rows, mesh, per_device, real, known=True)

    numbers = range(start, epochs * per_epoch)
    like = _agree_on_rows(lambda: rows_of(start)) if numbers else None
    return Batches(lambda: prefetched(map(load, numbers)), len(numbers))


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


def _open(data: Any) -> tuple[int, Callable[[np.ndarray], PyTree]]:
    """The number of rows, and a function that reads some."""
    if _is_source(data):
        return len(data), functools.partial(_read_source, data)
    if isinstance(data, Iterator) or (hasattr(data, "__iter__") and not _has_rows(data)):
        raise TypeError(
            f"data is a {type(data).__name__}, whose rows cannot be read by index. "
            "Pass a loader or a generator to dpjax.shard_batches."
        )
    arrays = jax.tree.map(np.asarray, as_arrays(data, "data"))
    return count_rows(arrays, "data"), lambda ids: jax.tree.map(lambda x: x[ids], arrays)


def _has_rows(data: Any) -> bool:
    return hasattr(data, "__len__") and hasattr(data, "__getitem__")


def _is_source(data: Any) -> bool:
    if isinstance(data, list):  # A list of arrays is a pytree, as everywhere in JAX.
        return not data or np.ndim(data[0] if hasattr(data[0], "shape") else 0) == 0
    is_array = hasattr(data, "__array__") or isinstance(data, Mapping)
    return _has_rows(data) and not is_array and jax.tree_util.all_leaves([data])


def _read_source(source: Any, ids: np.ndarray) -> PyTree:
    def stack(name: str, *rows: np.ndarray) -> np.ndarray:
        for i, row in zip(ids, rows, strict=True):
            if row.shape != rows[0].shape:
                raise ValueError(
                    f"{name} has shape {rows[0].shape} in example {ids[0]} and {row.shape} in "
                    f"example {i}. Pad the examples to one shape."
                )
        return np.stack(rows)

    first, *rest = (as_arrays(source[i], f"data[{i}]") for i in ids.tolist())
    return map_named(stack, first, "data[i]", *rest)
