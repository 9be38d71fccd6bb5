"""Reading this process's own loader, so that no batch is lost between the loader and the step.

| The loader                    | Is read                                                  |
| ----------------------------- | -------------------------------------------------------- |
| Has a state that can be saved | On demand, so that its state is never ahead              |
| Is a generator                | Ahead. Its next reader gets what is left over.           |
| Is another iterator           | On demand, since it may be reset without our knowing     |
| Has a length                  | Ahead. A new loop waits for the last one's reads.        |
| Has none                      | On demand, since a new loop may not start afresh         |
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Iterable, Iterator, Sized
from concurrent import futures
from typing import Any

import jax

from dpjax._core.trees import PyTree
from dpjax._data import torch_samplers
from dpjax._data.prefetch import ReadAhead, Reads
from dpjax._data.rows import own_rows, row_count

_METHODS = {"state_dict": "load_state_dict", "get_state": "set_state"}  # PyTorch's, and Grain's.
_generators = weakref.WeakKeyDictionary[Any, ReadAhead]()
_latest_reads = weakref.WeakKeyDictionary[Any, Reads]()


def _getter(holder: Any) -> str | None:
    pairs = _METHODS.items()
    return next((get for get, put in pairs if hasattr(holder, get) and hasattr(holder, put)), None)


def _next_rows(iterator: Iterator[PyTree]) -> PyTree | None:
    try:
        batch = next(iterator)  # Not a loop, whose `iter` would reset some iterators.
    except StopIteration:
        return None
    return own_rows(batch)


class Loader:
    """One pass at a time over an iterable."""

    def __init__(self, iterable: Iterable[PyTree]) -> None:
        self._iterable = iterable
        self._repeat = torch_samplers.batch_with_a_repeat(iterable)
        holders = iterable, torch_samplers.sampler_of(iterable)
        self._with_epochs: list[Any] = [x for x in holders if hasattr(x, "set_epoch")]
        self._epochs = self._their_epochs()
        self.rewind()

    @property
    def is_iterator(self) -> bool:
        """Whether it can be read only once."""
        return isinstance(self._iterable, Iterator)

    @property
    def may_begin_at_its_end(self) -> bool:
        """Whether an empty first pass is no sign of an iterator that was used up by mistake."""
        return not self.is_iterator or _getter(self._iterable) is not None

    def length(self) -> int | None:
        """The number of batches in a pass, if it is known and each pass is sure to begin afresh."""
        if self.is_iterator or _getter(self._iterable):
            return None
        with contextlib.suppress(TypeError):  # As from a DataLoader over a stream.
            return len(self._iterable)  # type: ignore[arg-type]
        return None

    def rewind(self, epoch: int | None = None, batches_read: int = 0) -> None:
        self._iterator: Iterator[PyTree] | None = None
        self._ahead: ReadAhead | None = None
        self._has_ended, self._batches_read = False, batches_read
        if epoch is not None:
            for holder in self._with_epochs:
                holder.set_epoch(epoch)
            self._epochs = self._their_epochs()

    def epoch_was_set(self) -> bool:
        """Whether the script has called `set_epoch` itself."""
        return self._their_epochs() != self._epochs

    def _their_epochs(self) -> list[Any]:
        return [getattr(holder, "epoch", None) for holder in self._with_epochs]

    def read(self) -> PyTree | None:
        """The next batch's rows, or None from the end of the pass on."""
        if self._has_ended:
            return None
        read = functools.partial(_next_rows, self._started())
        rows = self._ahead.next(read) if self._ahead else read()
        self._has_ended, self._batches_read = rows is None, self._batches_read + 1
        if rows is not None and self._repeat == (self._batches_read, row_count(rows)):
            return jax.tree.map(lambda x: x[:-1], rows)
        return rows

    def state(self) -> tuple[Any, Any]:
        holder, getter = self._holder()
        state, generator = getattr(holder, getter)(), self._torch_generator()
        return state, generator and generator.get_state()

    def set_state(self, stored: tuple[Any, Any]) -> None:
        (holder, getter), (state, random_state) = self._holder(), stored
        getattr(holder, _METHODS[getter])(state)
        if random_state is not None and (generator := self._torch_generator()):
            self._started()  # Starting the iterator draws from the generator.
            generator.set_state(random_state)

    def _torch_generator(self) -> Any:
        """The loader's `torch.Generator`, if it has one, whose state is saved with the loader's.

        A StatefulDataLoader resumes its epoch, but leaves its `generator=` in another state, so
        that later epochs would be shuffled differently.
        """
        generator = getattr(self._iterable, "generator", None)
        return generator if _getter(generator) == "get_state" else None

    def _holder(self) -> tuple[Any, str]:
        holder = self._iterable if _getter(self._iterable) else self._started()
        if getter := _getter(holder):
            return holder, getter
        raise TypeError(
            f"the position of a {type(self._iterable).__name__} cannot be saved, as it has no "
            "state_dict or get_state. Give shard_batches a Grain loader or torchdata's "
            "StatefulDataLoader itself, or use dpjax.batches."
        )

    def _started(self) -> Iterator[PyTree]:
        """The iterator of this pass, started if need be.

        It starts in the caller's thread, so that the loader's worker processes fork from that one.
        """
        iterable = self._iterable
        if self._iterator is not None:
            return self._iterator
        # A DataLoader with persistent workers resets the iterator that an earlier loop still reads.
        with contextlib.suppress(TypeError):  # A list has no weak references, and needs none.
            futures.wait([x for x in _latest_reads.get(iterable, ()) if not x.cancelled()])
        self._iterator = iter(iterable)
        if inspect.isgenerator(iterable):
            self._ahead = _generators[iterable] = _generators.get(iterable) or ReadAhead()
        elif isinstance(iterable, Sized) and not (
            self._iterator is iterable or _getter(iterable) or _getter(self._iterator)
        ):
            self._ahead = ReadAhead()
            with contextlib.suppress(TypeError):
                _latest_reads[iterable] = self._ahead.reads
        return self._iterator
