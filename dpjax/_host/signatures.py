"""Signing what is sent as a pickle, since unpickling runs code and Gloo authenticates nobody.

The signature is a GMAC: AES-GCM with nothing to encrypt. It is several times as fast as HMAC.
"""

import functools
import hmac
import os
import struct

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from dpjax._runtime.world import payload_key

_NONCE, _TAG = 12, 16
_PIECE = 1 << 30  # The library takes less than 2 GiB at a time.


def size_for(length: int) -> int:
    """Of the signature of so many bytes."""
    return _NONCE + _TAG * max(1, -(-length // _PIECE))


def sign(data: memoryview, nonce: bytes | None = None) -> bytes:
    """A nonce, and a tag for each piece of `data`."""
    parts = [nonce or os.urandom(_NONCE)]
    for start in range(0, max(1, len(data)), _PIECE):
        # With its place and the whole length, so that pieces cannot be swapped or dropped.
        own = parts[0] + struct.pack("<qq", start, len(data))
        parts.append(_cipher().encrypt(own, b"", data[start : start + _PIECE]))
    return b"".join(parts)


def verify(data: memoryview, signature: bytes) -> None:
    if not hmac.compare_digest(sign(data, signature[:_NONCE]), signature):
        raise RuntimeError(
            "a value from another process was not signed with this job's secret, so it was not "
            "unpickled. It was damaged on its way, or its sender does not belong to the job."
        )


@functools.cache
def _cipher() -> AESGCM:
    return AESGCM(payload_key())
