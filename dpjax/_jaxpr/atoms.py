"""Reading the types of a jaxpr's atoms, which are its variables and its literals."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core


def open_jaxpr(jaxpr: Any) -> core.Jaxpr:
    """The jaxpr itself, from one that may be closed over constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def shape_of(atom: Any) -> tuple[int, ...]:
    """The atom's shape. A token counts as a scalar."""
    return getattr(atom.aval, "shape", ())


def rank_of(atom: Any) -> int:
    return len(shape_of(atom))


def size_of(atom: Any) -> int:
    return math.prod(shape_of(atom))


def dtype_of(atom: Any) -> Any:
    """The atom's dtype. A token counts as a boolean."""
    return getattr(atom.aval, "dtype", np.dtype(bool))


def is_kind(atom: Any, *kinds: Any) -> bool:
    """Whether the atom's dtype is of any of `kinds`, such as `jnp.integer`."""
    return any(jax.dtypes.issubdtype(dtype_of(atom), kind) for kind in kinds)


def has_gradient(atom: Any) -> bool:
    return not is_kind(atom, jnp.integer, jnp.bool_, jax.dtypes.prng_key)


def is_ref(atom: Any) -> bool:
    """Whether the atom is a mutable `jax.Ref`."""
    return hasattr(atom.aval, "inner_aval")


def nbytes(atoms: Iterable[Any]) -> int:
    """The atoms' total size in bytes. Scalars count as nothing."""
    return sum(size_of(x) * dtype_of(x).itemsize for x in atoms if shape_of(x))


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [v for v in atoms if not isinstance(v, core.Literal)]


def atoms_of(eqn: core.JaxprEqn) -> list[Any]:
    """The equation's operands, and then its results."""
    return [*eqn.invars, *eqn.outvars]
