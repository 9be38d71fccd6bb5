"""The all-gather of bytes between processes, on which every host collective is built.

Compiled collectives need fixed shapes, and hang if the processes run different ones. Here each
process has a *payload* of any size, and may have made the wrong call or failed to prepare it. So an
exchange has two phases:

1. The *handshake* all-gathers one fixed-size *slot* from each process, with the same program
   whatever was called. A slot holds a digest of the call's *terms* (see `_core/agreement.py`), the
   payload's size or a mark of failure, and the payload itself if it fits. A mismatch therefore
   raises on every process instead of hanging, and small values need nothing more.
2. Larger payloads follow in chunks. All processes now know all sizes, so they make the same plan
   (`plan.py`), and run it one round at a time (`wire.py`).
"""

import hashlib
import json
import struct
from collections.abc import Callable, Mapping

import numpy as np

from dpjax._core.agreement import described, require_same, shared_failure
from dpjax._host.objects import Segments, decode, encode
from dpjax._host.plan import Packed, Round, plan_rounds, slot_size
from dpjax._host.wire import merge, move
from dpjax._host.zero_copy import aligned, outbox
from dpjax._runtime import activity
from dpjax._runtime.world import init

_Part = tuple[int, int, np.ndarray]
"""A sender, a place in its payload, and the bytes received from there on, perhaps with padding."""

_HEADER = struct.Struct("<16sq40x")  # Digest, size, and padding that aligns the payload.
_FAILED = -1


def exchange(
    prepare: Callable[[], tuple[Mapping[str, str], Segments]],
    *,
    target: int | None = None,
    advice: str = "Every process must make the same calls, in the same order.",
) -> list[np.ndarray]:
    """Every process's payload, on `target` or on all. Other processes get an empty list.

    `prepare` returns the terms that all processes must share, and this process's payload. If it
    raises anywhere, or the terms differ, every process raises the same error, and the next
    exchange works.
    """
    world = init()
    if world.size == 1:
        segments = prepare()[1]
        return [_read(segments, 0, aligned(sum(s.size for s in segments)))]
    failure = None
    try:
        terms, segments = prepare()
    except Exception as error:
        failure, terms, segments = error, {}, []
    with activity.exchanging():
        call = json.dumps(terms, sort_keys=True).encode()
        digest = hashlib.blake2b(call, digest_size=16).digest()
        size = sum(segment.size for segment in segments)
        slot = outbox()[: slot_size(world.size)]
        inline = slot.size - _HEADER.size
        _HEADER.pack_into(slot.data, 0, digest, _FAILED if failure else size)
        _read(segments if size <= inline else [], 0, slot[_HEADER.size :])
        slots = move(slot.size, None, None)
        digests, sizes = zip(*(_HEADER.unpack_from(row.data) for row in slots), strict=True)
        if _FAILED in sizes or len(set(digests)) > 1:
            _raise_everywhere(terms, failure, advice)

        payloads = {r: slots[r, _HEADER.size :][:n] for r, n in enumerate(sizes) if n <= inline}
        if target == world.rank:
            payloads[target] = _read(segments, 0, aligned(size))
        bulk = [n if n > inline and rank != target else 0 for rank, n in enumerate(sizes)]
        if any(bulk):
            payloads |= _send_bulk(segments, bulk, target)
    return [payloads[rank] for rank in range(world.size)] if target in (None, world.rank) else []


def agree(terms: Callable[[], Mapping[str, str]], advice: str) -> None:
    """Raises the same error on every process unless `terms` returns the same on all."""
    exchange(lambda: (terms(), []), advice=advice)


def _send_bulk(segments: Segments, sizes: list[int], target: int | None) -> dict[int, np.ndarray]:
    rank, payloads = init().rank, {}
    for chunk in plan_rounds(sizes, to_all=target is None):
        activity.advance()
        if isinstance(chunk, Packed):
            parts = _send_packed(segments, chunk)
        else:
            parts = _send_round(segments, chunk, target)
        for sender, start, row in parts:
            left = sizes[sender] - start
            if target not in (None, rank) or left <= 0:
                continue
            # A payload that came in one row, and fills at least half of it, is used in place. The
            # sender's own row cannot be: it is the outbox, which the next round overwrites. Nor can
            # a packed piece, which is not aligned.
            may_keep = isinstance(chunk, Round) and chunk.source != rank
            if start == 0 and row.size // 2 <= left <= row.size and may_keep:
                payloads[sender] = row[:left]
                continue
            if start == 0:
                payloads[sender] = aligned(left)
            payloads[sender][start : start + row.size] = row[:left]
        del parts, row  # Frees this chunk before the next one is allocated.
    return payloads


def _send_round(segments: Segments, chunk: Round, target: int | None) -> list[_Part]:
    source, start, size = chunk
    if source in (None, init().rank):
        _read(segments, start, outbox()[:size])
    rows = move(size, source, target)
    return [(sender, start, row) for sender, row in enumerate(rows, source or 0)]


def _send_packed(segments: Segments, chunk: Packed) -> list[_Part]:
    rank = init().rank
    outbox()[: chunk.size] = 0
    for source, start, size, offset in chunk.pieces:
        if source == rank:
            _read(segments, start, outbox()[offset : offset + size])
    merged = merge(chunk.size)
    return [(source, start, merged[at : at + size]) for source, start, size, at in chunk.pieces]


def _read(segments: Segments, start: int, out: np.ndarray) -> np.ndarray:
    """Fills `out` with the payload's bytes from `start`, and zeros after its end."""
    filled = 0
    for segment in segments:
        if start < segment.size:
            part = segment[start : start + out.size - filled]
            out[filled : filled + part.size] = part
            filled += part.size
            if filled == out.size:
                break
        start = max(0, start - segment.size)
    out[filled:] = 0
    return out


def _raise_everywhere(terms: Mapping[str, str], failure: Exception | None, advice: str) -> None:
    """Raises the same error on every process.

    The handshake showed only that something is wrong. A second exchange finds out what.
    """
    mine = [dict(terms), failure and described(failure), advice]
    reports = list(map(decode, exchange(lambda: ({}, encode(mine)))))
    failures = {rank: report[1] for rank, report in enumerate(reports) if report[1]}
    if failures:
        raise shared_failure(failures) from failure
    require_same({rank: report[0] for rank, report in enumerate(reports)}, reports[0][2])
