"""Signing what is sent as a pickle, since unpickling runs code and Gloo authenticates nobody.

Short data is signed with keyed BLAKE2, which takes a microsecond to start. Long data is signed with
GMAC, which is AES-GCM with nothing to encrypt, and reads several times as fast.
"""

import hashlib
import hmac
import os
from collections.abc import Sequence

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from dpjax._runtime.world import payload_key

_NONCE, _TAG = 12, 16
SIZE = _NONCE + _TAG
_SHORT = 1 << 14
_PIECE = 1 << 30  # OpenSSL takes less than 2 GiB at a time.


def sign(parts: Sequence[bytes | memoryview], nonce: bytes | None = None) -> bytes:
    """The data's signature: `SIZE` bytes, which do not depend on how it is divided into parts."""
    key = payload_key()  # Each algorithm has its own half.
    if sum(map(len, parts)) <= _SHORT:
        return hashlib.blake2b(b"".join(parts), key=key[:16], digest_size=SIZE).digest()
    nonce = nonce or os.urandom(_NONCE)
    mac = Cipher(algorithms.AES(key[16:]), modes.GCM(nonce)).encryptor()
    for part in parts:
        for start in range(0, len(part), _PIECE):
            mac.authenticate_additional_data(memoryview(part)[start : start + _PIECE])
    mac.finalize()
    return nonce + mac.tag


def verify(data: memoryview, signature: bytes) -> None:
    nonce = signature[:_NONCE].ljust(_NONCE)  # A forged payload may end early.
    if not hmac.compare_digest(sign([data], nonce), signature):
        raise RuntimeError(
            "a value from another process was not signed with this job's secret, so it was not "
            "unpickled. It was damaged on its way, or its sender does not belong to the job."
        )
