"""One part's rows of a random draw, bit for bit as one device makes them.

With JAX's default generator, each entry of a draw is a hash of the key and of the entry's flat
index. So a part computes the indices that its rows have in the whole draw, and hashes only those.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.random import threefry2x32_p

from dpjax._core.placement import Split
from dpjax._jaxpr.atoms import dtype_of
from dpjax._partition.rows.parts import Part


def is_by_index(eqn: core.JaxprEqn) -> bool:
    """Whether `own_draw` can do this `random_bits` or `random_split`."""
    is_threefry = dtype_of(eqn.invars[0]).name == "key<fry>"
    # One hash gives 64 bits. For more, JAX splits the key first.
    bits = eqn.params.get("bit_width", 64) * eqn.params.get("num_streams", 1)
    with eqn.ctx.manager:
        by_index = jax.config.values["jax_threefry_partitionable"]
    return is_threefry and by_index and bits <= 64 and eqn.params.get("num_streams", 1) <= 2


def own_draw(eqn: core.JaxprEqn, keys: jax.Array, rows: Split, part: Part) -> list[jax.Array]:
    """The results of `eqn`, which was traced for this part's number of rows."""
    shape = tuple(eqn.params["shape"])
    indices = _flat_indices(shape, Split(rows.axis - keys.ndim, rows.inner), part)
    words = jnp.unstack(jax.random.key_data(keys), axis=-1)
    words = tuple(x.reshape(keys.shape + (1,) * len(shape)) for x in words)
    operands = (jnp.broadcast_to(x, keys.shape + shape) for x in (*words, *indices))
    first, second = threefry2x32_p.bind(*operands)
    if eqn.primitive is core.primitives.random_split_p:
        return [jax.random.wrap_key_data(jnp.stack([first, second], -1), impl="threefry2x32")]
    dtype = dtype_of(eqn.outvars[0])
    if len(eqn.outvars) == 2:
        return [first.astype(dtype), second.astype(dtype)]
    if dtype == jnp.uint64:
        return [first.astype(dtype) << 32 | second.astype(dtype)]
    return [(first ^ second).astype(dtype)]


def _flat_indices(shape: tuple[int, ...], rows: Split, part: Part) -> tuple[jax.Array, jax.Array]:
    """The high and the low 32 bits of each entry's index in the draw for all real rows."""
    assert rows.inner
    # The draw is (blocks, rows, run), flattened: a row's entries lie in runs, one in each block.
    run = rows.inner * math.prod(shape[rows.axis + 1 :])
    blocks = math.prod(shape) // (len(part.mask) * run) if run else 0
    count, places = part.real_rows.astype(jnp.uint32), part.places.astype(jnp.uint32)
    numbers = (lax.iota(jnp.uint32, blocks)[:, None] * count + places)[..., None]
    start = numbers * jnp.uint32(run)
    low = start + lax.iota(jnp.uint32, run)
    high = high_word(numbers, run) + (low < start)
    return high.reshape(shape), low.reshape(shape)


def high_word(x: jax.Array, factor: int) -> jax.Array:
    """The high 32 bits of `x * factor`, from 16-bit halves, since 64-bit integers may be off."""
    x_high, x_low = x >> 16, x & 0xFFFF
    factor_high, factor_low = (jnp.uint32(half) for half in divmod(factor, 1 << 16))
    middle = x_high * factor_low + (x_low * factor_low >> 16)
    carried = x_low * factor_high + (middle & 0xFFFF)
    return x_high * factor_high + (middle >> 16) + (carried >> 16)
