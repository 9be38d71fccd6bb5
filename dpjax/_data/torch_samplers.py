"""What the sampler of a PyTorch DataLoader says about this process's share of the data."""

import copy
import sys
from typing import Any

import jax
import numpy as np

from dpjax._core.agreement import checksum
from dpjax._data.rows import as_arrays

_SAMPLED_ROWS = 8


def is_data_loader(loader: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(loader, data.DataLoader)


def sampler_of(loader: Any) -> Any:
    """The loader's sampler, or None unless it is a DataLoader that reads its dataset by index."""
    if not is_data_loader(loader):
        return None
    if isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset):
        return None
    if loader.batch_sampler is None:
        return loader.sampler
    return getattr(loader.batch_sampler, "sampler", None)


def batch_with_a_repeat(loader: Any) -> tuple[int, int] | None:
    """The number, from 1, and the size of the batch whose last row another process has too.

    A `DistributedSampler` gives all processes equally many examples. It does so by repeating some,
    each as the last example of a process.
    """
    if (sampler := sampler_of(loader)) is None:
        return None
    if not isinstance(sampler, sys.modules["torch.utils.data"].DistributedSampler):
        return None
    size = getattr(loader.batch_sampler, "batch_size", None)
    own = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
    if not size or len(sampler) != own + 1:
        return None
    number, rows = divmod(own, size)
    return number + 1, rows + 1


def whole_dataset_checksum(loader: Any) -> str | None:
    """For a loader that shuffles all of its dataset, a checksum of a few different examples.

    Processes that shuffle one dataset with other seeds read other batches, and still the same rows.
    """
    sampler = sampler_of(loader)
    if type(sampler).__name__ != "RandomSampler" or getattr(sampler, "replacement", False):
        return None
    if len(sampler) != len(loader.dataset) or not len(sampler):
        return None
    # A copy, since a dataset may open a file at its first read, which workers must not inherit.
    dataset = copy.copy(loader.dataset)
    ids = np.linspace(0, len(dataset) - 1, _SAMPLED_ROWS, dtype=int).tolist()
    try:
        examples = [jax.tree.leaves(as_arrays(dataset[i], "example")) for i in ids]
    except (TypeError, ValueError):  # Only the loader's `collate_fn` may understand them.
        return None
    numbers = ([x for x in leaves if not x.dtype.hasobject] for leaves in examples)
    sums = [checksum(b"".join(x.tobytes() for x in leaves)) for leaves in numbers]
    return checksum(f"{len(dataset)} {sums}") if len(set(sums)) > 2 else None
