"""Waiting in the background, and for how long."""

import threading
from collections.abc import Callable


def spawn(target: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


def patience(timeout: float) -> float:
    """How long to wait for others to start. Importing JAX alone can outlast a short timeout."""
    return max(timeout, 10)
