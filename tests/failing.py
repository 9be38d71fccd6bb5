"""Expecting an error that compiled code raises from a callback."""

import contextlib

import jax
import numpy as np
import pytest


@contextlib.contextmanager
def raises_when_run(match):
    """Expects the error in the block and at the next barrier, and keeps it from later tests.

    jax 0.10 raises it again at every `effects_barrier`, until each device has run another effect.
    """
    try:
        with pytest.raises(Exception, match=match):
            yield
        with pytest.raises(Exception, match=match):
            jax.effects_barrier()
    finally:
        harmless = jax.pmap(lambda x: jax.debug.callback(lambda _: None, x) or x)
        harmless(np.zeros(jax.local_device_count()))
        jax.effects_barrier()
