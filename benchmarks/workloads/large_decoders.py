"""Decoders with the shapes of Llama 2, that compute in bfloat16 from float32 parameters."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

HEAD, VOCABULARY, TOKENS = 128, 32000, 2048
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))


class Decoder(NamedTuple):
    layers: int
    width: int
    inner: int
    key_heads: int
    scanned: bool = True
    """With `jax.checkpoint` around each layer. Otherwise it is unrolled, and has none."""
    fused: bool = False
    """Whether attention is cuDNN's. Scanned layers then need no `jax.checkpoint`."""


DECODERS = {
    "1.3B": Decoder(24, 2048, 5120, 16, fused=True),
    "1.3B, unrolled": Decoder(24, 2048, 5120, 16, scanned=False, fused=True),
    "7B": Decoder(32, 4096, 11008, 32),
    "70B": Decoder(80, 8192, 28672, 8),
    "unrolled": Decoder(12, 4096, 11008, 32, scanned=False),
}


def shapes(model: Decoder, vocabulary: int = VOCABULARY) -> dict[str, Any]:
    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def layer(*stack: int) -> dict[str, Any]:
        d, inner, keys = model.width, model.inner, model.key_heads * HEAD
        own = {"q": (d, d), "k": (d, keys), "v": (d, keys), "out": (d, d), "norm": (d,)}
        own |= {"gate": (d, inner), "up": (d, inner), "down": (inner, d), "second norm": (d,)}
        return {name: array(*stack, *shape) for name, shape in own.items()}

    return {
        "table": array(vocabulary, model.width),
        "layers": layer(model.layers) if model.scanned else [layer() for _ in range(model.layers)],
        "norm": array(model.width),
        "head": array(model.width, vocabulary),
    }


Constrain = Callable[[jax.Array], jax.Array]


def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    return (x * jax.lax.rsqrt(square + 1e-5) * scale).astype(x.dtype)


def layer(
    x: jax.Array, p: Any, by_rows: Constrain = lambda x: x, fused: bool = False
) -> tuple[jax.Array, None]:
    def dense(x: jax.Array, w: jax.Array) -> jax.Array:
        return by_rows(x @ w.astype(jnp.bfloat16))

    h = norm(x, p["norm"])
    q, k, v = (dense(h, p[name]).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
    h = jax.nn.dot_product_attention(
        q, k, v, is_causal=True, implementation="cudnn" if fused else None
    )
    x += dense(h.reshape(x.shape), p["out"])
    h = norm(x, p["second norm"])
    return x + dense(jax.nn.silu(dense(h, p["gate"])) * dense(h, p["up"]), p["down"]), None


def loss(params: Any, batch: Any, by_rows: Constrain = lambda x: x, fused: bool = False) -> Any:
    """Under plain `jit`, `by_rows` must constrain the activations. dpjax does not pass it."""
    body = functools.partial(layer, by_rows=by_rows, fused=fused)
    x = by_rows(params["table"].astype(jnp.bfloat16)[batch[0]])
    if isinstance(params["layers"], list):
        for own in params["layers"]:
            x = body(x, own)[0]
    else:
        body = body if fused else jax.checkpoint(body, prevent_cse=False)
        x = jax.lax.scan(body, x, params["layers"])[0]
    logits = by_rows(norm(x, params["norm"]) @ params["head"].astype(jnp.bfloat16))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), batch[1])
    return losses.mean()
