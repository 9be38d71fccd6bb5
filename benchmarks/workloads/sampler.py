"""A decoder that samples with a KV cache, and casts its float32 weights where it uses them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

END = 0
"""The token that ends a row."""


def shapes(layers: int, width: int, inner: int, keys: int, vocabulary: int) -> dict[str, Any]:
    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    layer = {"q": (width, width), "k": (width, keys), "v": (width, keys), "out": (width, width)}
    layer |= {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
    layer |= {"norm": (width,), "second norm": (width,)}
    return {
        "table": array(vocabulary, width),
        "layers": {name: array(layers, *shape) for name, shape in layer.items()},
        "norm": array(width),
        "head": array(width, vocabulary),
    }


def forward(params: Any, tokens: jax.Array, start: Any, cache: Any, dtype: Any) -> tuple[Any, Any]:
    """The logits after `tokens`, which begin at position `start`, and the cache with them."""
    length, _, head = cache[0].shape[2:]
    seen = jnp.arange(length) <= start + jnp.arange(tokens.shape[1])[:, None]

    def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
        square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
        return (x * lax.rsqrt(square + 1e-5) * scale).astype(dtype)

    def dense(x: jax.Array, w: jax.Array) -> jax.Array:
        return x @ w.astype(dtype)

    def layer(carry: Any, own: Any) -> tuple[Any, None]:
        (x, cache), (number, p) = carry, own
        h = norm(x, p["norm"])
        q, *new = (dense(h, p[name]).reshape(*x.shape[:2], -1, head) for name in "qkv")
        cache = [
            lax.dynamic_update_slice(old, entries[None], (number, 0, start, 0, 0))
            for old, entries in zip(cache, new, strict=True)
        ]
        h = jax.nn.dot_product_attention(q, cache[0][number], cache[1][number], mask=seen)
        x += dense(h.reshape(x.shape), p["out"])
        h = norm(x, p["second norm"])
        x += dense(jax.nn.silu(dense(h, p["gate"])) * dense(h, p["up"]), p["down"])
        return (x, cache), None

    x = params["table"][tokens].astype(dtype)
    (x, cache), _ = lax.scan(layer, (x, cache), (jnp.arange(len(cache[0])), params["layers"]))
    return dense(norm(x[:, -1], params["norm"]), params["head"]).astype(jnp.float32), cache


def sample(
    params: Any,
    prompts: jax.Array,
    key: jax.Array,
    *,
    count: int,
    head: int,
    loop: str = "while_loop",
    dtype: Any = jnp.bfloat16,
) -> jax.Array:
    """`count` tokens for each prompt. A `while_loop` stops once every row has ended."""
    (rows, start), (layers, _, keys) = prompts.shape, params["layers"]["k"].shape
    cache = [jnp.zeros((layers, rows, start + count, keys // head, head), dtype)] * 2

    def one(carry: Any) -> Any:
        i, tokens, ended, logits, cache = carry
        token = jnp.where(ended, END, jax.random.categorical(jax.random.fold_in(key, i), logits))
        after = forward(params, token[:, None], start + i, cache, dtype)
        return i + 1, tokens.at[:, i].set(token), ended | (token == END), *after

    first = 0, jnp.full((rows, count), END), jnp.zeros(rows, bool)
    first += forward(params, prompts, 0, cache, dtype)
    if loop == "while_loop":
        return lax.while_loop(lambda carry: (carry[0] < count) & ~carry[2].all(), one, first)[1]
    if loop == "fori_loop":
        return lax.fori_loop(0, count, lambda _, carry: one(carry), first)[1]
    return lax.scan(lambda carry, _: (one(carry), None), first, length=count)[0][1]
