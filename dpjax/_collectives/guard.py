"""Errors from compiled code, for faults that depend on traced values."""

import jax
from jax import lax


def raise_if(condition: jax.Array, message: str, *values: jax.Array) -> None:
    """Fails the program with `message`, formatted with `values`. JAX raises at the next wait."""

    def fail(condition: jax.Array, *values: jax.Array) -> None:
        if condition:  # Under vmap both branches run.
            raise ValueError(message.format(*values))

    lax.cond(condition, lambda: jax.debug.callback(fail, condition, *values), lambda: None)
