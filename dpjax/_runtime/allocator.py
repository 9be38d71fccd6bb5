"""Keeping a CPU process's resident memory near what its step really uses."""

import ctypes
import platform

_M_MMAP_THRESHOLD, _M_MMAP_MAX = -3, -4
_LARGE_BLOCK, _MOST_LARGE_BLOCKS = 1 << 20, 65536


def return_freed_memory() -> None:
    """Gives back what the compiler has freed, and from now on each large block that is freed.

    For speed, `dpjax run` tells glibc to keep all blocks. Small allocations then split those that
    a step's temporaries and its kernels have freed, and the next step needs new ones.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)
        libc.mallopt(_M_MMAP_MAX, _MOST_LARGE_BLOCKS)
        libc.malloc_trim(0)
