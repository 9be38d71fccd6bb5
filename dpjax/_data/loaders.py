"""Global batches from a loader in each process."""

import functools
from collections.abc import Iterable, Iterator

from jax.sharding import Mesh

from dpjax._core.checks import check_count
from dpjax._core.trees import PyTree
from dpjax._data.batch import Batch
from dpjax._data.prefetch import prefetched
from dpjax._data.rows import own_rows
from dpjax._data.shard import RowCounts, shard_together
from dpjax._runtime.mesh import data_mesh


def shard_batches(
    iterable: Iterable[PyTree], *, size: int | None = None, mesh: Mesh | None = None
) -> Iterator[Batch]:
    """`Batch`es from this process's own loader, which is read ahead in a thread.

    A process whose loader ends early contributes no rows until all have ended, so nothing is
    dropped and nobody waits for ever.

    Args:
        iterable: Pytrees of arrays or tensors: a Grain or PyTorch loader, or a generator.
        size: The most rows in any batch of any process. By default short batches are padded to an
            earlier size, and a larger one compiles anew.
        mesh: The devices to use, if not all of the job's.

    Example:
        >>> loader = ({"x": np.ones(n)} for n in (4, 4, 1))
        >>> [int(batch.mask.sum()) for batch in dpjax.shard_batches(loader)]
        [4, 4, 1]
    """
    size = None if size is None else check_count("size", size)
    sizes: RowCounts = {}
    # `map` starts the loader here, so that its worker processes fork from the caller's thread.
    fetch = functools.partial(next, prefetched(map(own_rows, iterable)), None)
    return iter(functools.partial(shard_together, fetch, data_mesh(mesh), size, sizes), None)
