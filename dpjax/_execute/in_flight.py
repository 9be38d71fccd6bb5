"""Bounding how far Python runs ahead of virtual CPU devices.

XLA lets each CPU device have 32 computations in flight, and waits for a free slot in the thread
pool that also runs them. With several devices in a process, that wait can take the thread that
another device needs to join a collective, and the job deadlocks.
"""

import collections

import jax
from jax.sharding import Mesh

# Far below 32, since whatever the user computes between two steps takes slots too.
_MAX_STEPS = 2
_results = collections.deque[jax.Array]()


def needs_limit(mesh: Mesh) -> bool:
    devices = mesh.devices.ravel()
    shares_a_process = len({device.process_index for device in devices}) < len(devices)
    return devices[0].platform == "cpu" and shares_a_process


def limit(result: jax.Array) -> None:
    """Takes a result of the step just started, and waits for the older steps."""
    _results.append(result)
    if len(_results) > _MAX_STEPS and not (oldest := _results.popleft()).is_deleted():
        oldest.block_until_ready()
