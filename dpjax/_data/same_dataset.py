"""Checking that every process has given `batches` the same dataset.

What is in memory is compared whole. Any other source is compared by a few rows.
"""

import collections
import math
import warnings
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np

from dpjax._core.agreement import checksum, require_same
from dpjax._core.checks import is_mapped
from dpjax._core.trees import named_leaves
from dpjax._data.datasets import Read, is_source
from dpjax._data.rows import as_arrays
from dpjax._host.exchange import agree, exchange
from dpjax._host.objects import decode, encode
from dpjax._launch.faults import name_ranks

SAME_DATA = (
    "Give batches the whole dataset, in one order, and the same arguments on every process. For "
    "data that each process loads for itself, use shard_batches."
)
_SAMPLED_ROWS = 16
_MAPPED_ROWS = 1024
_CHUNK_BYTES = 2**24
_RANDOM_READS = 4


def require_same_rows(data: Any, length: int, read: Read) -> None:
    if not is_source(data):
        agree(lambda: _checksums_of_arrays(data), SAME_DATA)
    elif isinstance(data, list):
        agree(lambda: _checksum_of_examples(data), SAME_DATA)
    else:
        _compare_samples(length, read)


def _checksums_of_arrays(data: Any) -> dict[str, str]:
    def one(x: np.ndarray) -> int:
        x = x[:: math.ceil(len(x) / _MAPPED_ROWS)] if is_mapped(x) else x
        rows, total = max(1, _CHUNK_BYTES // max(1, x[:1].nbytes)), 0
        for start in range(0, len(x), rows):
            total = zlib.crc32(x[start : start + rows].tobytes(), total)
        return total

    leaves = named_leaves(as_arrays(data, "data"), "data").items()
    return {name: f"rows with checksum {one(np.asarray(x)):08x}" for name, x in leaves}


def _checksum_of_examples(data: list[Any]) -> dict[str, str]:
    total = 0
    for i, example in enumerate(data):
        for x in jax.tree.leaves(as_arrays(example, f"data[{i}]")):
            total = zlib.crc32(np.asarray(x).tobytes(), total)
    return {"data": f"rows with checksum {total:08x}"}


class _Sample(NamedTuple):
    """What one process found in the sampled rows of one leaf."""

    checksum: str
    is_random: bool
    is_constant: bool
    tells_neighbours_apart: bool


def _compare_samples(length: int, read: Read) -> None:
    """Compares a few of a source's rows between processes.

    A source may augment its rows at random. So each is read twice, and a leaf that changes on any
    process is left out. An augmentation that is seeded by the rank does not change, so
    it is enough that one leaf tells the rows apart and is the same everywhere. It must tell
    neighbours apart: the labels of a dataset that is sorted by class are the same in every share.
    """
    firsts = np.linspace(0, max(0, length - 2), _SAMPLED_ROWS // 2).astype(int).tolist()
    pairs = [(i, min(i + 1, length - 1)) for i in firsts]
    ids = [i for pair in pairs for i in pair]

    def sample() -> dict[str, _Sample]:
        seen: Any = collections.defaultdict(lambda: collections.defaultdict(set))
        for i in ids * 2:
            for name, x in named_leaves(read(np.array([i])), "data").items():
                seen[name][i].add(checksum(x.tobytes()))
        return {
            name: _Sample(
                checksum("".join(min(row) for row in rows.values())),
                is_random=any(len(row) > 1 for row in rows.values()),
                is_constant=len(set().union(*rows.values())) == 1,
                tells_neighbours_apart=sum(rows[i] != rows[j] for i, j in pairs) > 1,
            )
            for name, rows in seen.items()
        }

    samples = list(map(decode, exchange(lambda: ({"call": "batches"}, encode(sample())))))
    random = {name for own in samples for name, x in own.items() if x.is_random}
    alike = [
        x
        for name, x in samples[0].items()
        if all(own.get(name) == x for own in samples) and not (x.is_constant or x.is_random)
    ]
    if any(x.tells_neighbours_apart for x in alike):
        return
    if random:
        _compare_random_leaves(sorted(random), ids, read)
    terms = {
        rank: {
            name: f"rows with checksum {x.checksum}"
            for name, x in own.items()
            if name not in random
        }
        for rank, own in enumerate(samples)
    }
    if not alike:
        require_same(terms, SAME_DATA)
    elif any(own != terms[0] for own in terms.values()):
        warnings.warn(
            "the processes' examples differ, except in what is sorted, as labels may be. Unless "
            f"that is augmentation, most examples will never be used. {SAME_DATA}",
            stacklevel=4,
        )


def _compare_random_leaves(names: list[str], ids: list[int], read: Read) -> None:
    """Refuses rows that differ more between processes than between two reads in one.

    If two processes draw alike, the means of all reads in one lie below those in the other with a
    chance of 1 in 35. That this is so for half of 16 rows has a chance of under 1 in 10**8.
    """

    def means() -> np.ndarray:
        reads = [read(np.array([i])) for _ in range(_RANDOM_READS) for i in ids]
        leaves = [named_leaves(row, "data") for row in reads]
        found = [[np.real(row[name]).astype(float).mean() for name in names] for row in leaves]
        return np.reshape(found, (_RANDOM_READS, len(ids), len(names)))

    everyone = np.stack(list(map(decode, exchange(lambda: ({"call": "batches"}, encode(means()))))))
    low, high = everyone.min(1), everyone.max(1)
    rows_apart = ((low > high[0]) | (high < low[0])).sum(1)
    for name, counts in zip(names, rows_apart.T, strict=True):
        if ranks := np.flatnonzero(counts >= _SAMPLED_ROWS // 2).tolist():
            raise ValueError(
                f"{name} is random, and has other rows on {name_ranks(ranks)} than on rank 0, "
                f"beyond what its randomness explains. {SAME_DATA}"
            )
