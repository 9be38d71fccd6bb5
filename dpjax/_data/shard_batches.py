"""Global batches from each process's own loader."""

import base64
import copy
import pickle
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

from jax.sharding import Mesh

from dpjax import host
from dpjax._core.checks import MOST_ROWS, check_count
from dpjax._core.trees import PyTree
from dpjax._data import positions
from dpjax._data.batch import Batch
from dpjax._data.lengths import Padder
from dpjax._data.loader import Loader
from dpjax._data.shard import shard_together
from dpjax._host.exchange import agree
from dpjax._runtime.mesh import data_mesh
from dpjax._runtime.world import init


class _Position(NamedTuple):
    """Of one process. Padding depends on earlier batches, so what those were is a part of it."""

    epoch: int
    loader: bytes
    sizes: positions.RowCounts
    lengths: Any


class ShardBatches(positions.Stream):
    """What `shard_batches` returns."""

    def __init__(
        self, loader: Loader, epochs: int, size: int | None, padder: Padder | None, mesh: Mesh
    ) -> None:
        self._loader, self._epochs, self._size = loader, epochs, size
        self._padder, self._mesh = padder, mesh
        self._sizes: positions.RowCounts = {}
        self._state: bytes | None = None
        """The loader's, after its latest batch. It is None unless checkpoints need it."""
        self._cursor = positions.Cursor(None)
        self._begin(0)

    def __iter__(self) -> Self:
        if self._has_ended and self._state is not None:
            warnings.warn(
                "these batches are used up. For several passes, give shard_batches epochs=.",
                stacklevel=2,
            )
        return self

    def __next__(self) -> Batch:
        while self._epoch < self._epochs:
            batch = shard_together(self._read, self._mesh, self._size, self._sizes, self._padder)
            if batch is not None:
                self._may_be_empty = True
                return self._cursor.hand_out(batch, self._position())
            # If a whole pass had no batch, no later one is tried.
            self._begin(self._epoch + 1 if self._may_be_empty else self._epochs)
        self._has_ended = True
        raise StopIteration

    def _begin(self, epoch: int) -> None:
        self._epoch, self._has_ended, self._may_be_empty = epoch, False, False
        self._loader.rewind(epoch if self._epochs > max(1, epoch) else None)

    def _read(self) -> PyTree | None:
        # Not the state after its end, from which some loaders start again.
        if (rows := self._loader.read()) is not None and self._state is not None:
            self._state = self._loader.state()
        return rows

    def _position(self) -> _Position | None:
        if self._state is None:
            return None
        padding = copy.deepcopy((self._sizes, self._padder.seen if self._padder else {}))
        return _Position(self._epoch, self._state, *padding)

    def _track(self) -> None:
        if self._state is None:
            self._state = self._loader.state()
            self._cursor.move_to(self._position())
        super()._track()

    def _stored(self, position: _Position | None) -> dict[str, Any]:
        # A batch from before `_track` has none, and the loader has not been read since.
        own = base64.b64encode(pickle.dumps(tuple(position or self._position() or ()))).decode()
        everyone = host.gather_object(own)
        return {"kind": "shard_batches", "devices": self._mesh.size, "processes": everyone}

    def _resume(self, stored: dict[str, Any] | None, step: int) -> None:
        if stored is None:
            if step:
                message = "the checkpoint was saved without data=, so the loader starts afresh."
                warnings.warn(message, stacklevel=4)
            return
        positions.require_kind(stored, "shard_batches")
        if (saved := len(stored["processes"])) != init().size:
            raise ValueError(
                f"the checkpoint has the positions of {saved} processes' loaders, and this job has "
                f"{init().size}, so their shares no longer fit. Run {saved}, or restore through a "
                "Checkpoints without data=. dpjax.batches resumes on any number."
            )

        def move() -> dict[str, str]:
            own = _Position(*pickle.loads(base64.b64decode(stored["processes"][init().rank])))
            self._begin(own.epoch)
            self._loader.set_state(own.loader)
            self._state, self._may_be_empty = own.loader, True
            self._sizes = own.sizes if stored["devices"] == self._mesh.size else {}
            if self._padder:
                self._padder.seen = own.lengths
            self._cursor.move_to(self._position())
            return {"call": "Checkpoints.restore"}

        agree(move, "")


def shard_batches(
    iterable: Iterable[PyTree],
    *,
    epochs: int = 1,
    size: int | None = None,
    pad: PyTree = None,
    mesh: Mesh | None = None,
) -> Iterator[Batch]:
    """`Batch`es from this process's own loader.

    A process whose loader ends early contributes no rows until all have ended, so nothing is
    dropped and nobody waits for ever. The result is an iterator: a loop over it goes on where the
    last one left off.

    Args:
        iterable: Pytrees of arrays or tensors: a Grain or PyTorch loader, or a generator.
        epochs: The number of passes over it. Each begins when all processes have ended the last.
        size: The most rows in any batch of any process. By default short batches are padded to an
            earlier size, and a larger one compiles anew.
        pad: A fill value for sequences of any length, or a pytree prefix of them, in which None
            or a missing key leaves a leaf alone. Further axes are padded to the longest on any
            process. Those that vary are rounded up, so that few shapes compile.
        mesh: The devices to use, if not all of the job's.

    Example:
        >>> loader = ({"x": np.ones(n)} for n in (4, 4, 1))
        >>> [int(batch.mask.sum()) for batch in dpjax.shard_batches(loader)]
        [4, 4, 1]
    """
    size = None if size is None else check_count("size", size, most=MOST_ROWS)
    if not (isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")):
        raise TypeError(f"iterable is a {type(iterable).__name__}. Pass a loader or a generator.")
    if check_count("epochs", epochs, 0) > 1 and isinstance(iterable, Iterator):
        raise ValueError(
            f"a {type(iterable).__name__} can be read only once, and epochs={epochs}. Pass the "
            "loader or dataset that it came from."
        )
    padder = None if pad is None else Padder(pad, single_batch=False)
    return ShardBatches(Loader(iterable), epochs, size, padder, data_mesh(mesh))
