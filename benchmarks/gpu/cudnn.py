"""JAX's cuDNN attention without a GPU: traced, or run on the CPU.

The primitives stay JAX's own, with their rules for gradients, `vmap` and partitioning. Only the
questions to the driver and the final kernel are replaced. JAX caches what it has traced and
compiled, so make a function inside the block in which it is used.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax._src.interpreters import mlir

from dpjax._core.cards import CARDS
from dpjax._runtime.compat import absent_cudnn

_HIDDEN = -1e30  # Finite, so that a query which may see no key gives no NaN.


class KernelCall(NamedTuple):
    backward: bool
    rows: int
    """On one device, after any partitioning."""


def traceable() -> contextlib.AbstractContextManager[None]:
    """Tells JAX that it has cuDNN and an H100, which is enough to trace and compile."""
    return absent_cudnn(CARDS["H100"].compute_capability)


@contextlib.contextmanager
def on_cpu() -> Iterator[list[KernelCall]]:
    """Runs the kernel on CPU devices as plain attention, forward and backward.

    It honours both layouts, a bias and its gradient, causal and padding masks, sequence lengths,
    a sliding window and grouped heads. **The kernel's own dropout is ignored**, since only cuDNN
    knows its bits. Packed or paged sequences, ALiBi and `score_mod` are refused.

    Yields:
        A list that grows as kernels are lowered. Under a sharded `jit` that is during compilation.
    """
    calls: list[KernelCall] = []

    def rule(kernel: Callable[..., Any], ctx: Any, *operands: Any, **params: Any) -> Any:
        calls.append(KernelCall(kernel is _backward, ctx.avals_in[0].shape[0]))
        plain = functools.partial(kernel, **params)
        return mlir.lower_fun(plain, multiple_results=True)(ctx, *operands)

    kernels = {
        fused._dot_product_attention_fwd_p: _forward,
        fused._dot_product_attention_bwd_p: _backward,
    }
    rules = mlir._platform_specific_lowerings["cpu"]  # JAX has no call that removes a rule.
    before = {primitive: rules[primitive] for primitive in kernels if primitive in rules}
    try:
        for primitive, kernel in kernels.items():
            mlir.register_lowering(primitive, functools.partial(rule, kernel), platform="cpu")
        with traceable():
            yield calls
    finally:
        for primitive in kernels:
            rules.pop(primitive, None)
        rules.update(before)


def _forward(*operands: jax.Array, is_training: bool, **params: Any) -> list[jax.Array]:
    _, _, v, scores, seen = _scores(operands, **params)
    log_sum = jax.nn.logsumexp(scores, axis=-1)
    weights = jnp.where(seen, jax.nn.softmax(scores), 0)
    out = _swapped(weights @ v, params["layout"]).astype(operands[0].dtype)
    return [out, log_sum] if is_training else [out]


def _backward(*operands: jax.Array, **params: Any) -> list[jax.Array]:
    """Like cuDNN, it trusts the saved output and log-sum, so a mix-up of those shows."""
    q, k, v, scores, seen = _scores(operands, **params)
    log_sum, layout, scale = operands[10], params["layout"], params["scale"]
    out, d_out = (_swapped(x, layout).astype(jnp.float32) for x in operands[11:13])
    _check_rows(len(q), log_sum=log_sum, output=out, cotangent=d_out)
    weights = jnp.where(seen, jnp.exp(scores - log_sum[..., None]), 0)
    d_scores = weights * (d_out @ v.mT - (d_out * out).sum(-1, keepdims=True))

    def by_group(grad: jax.Array, given: jax.Array) -> jax.Array:
        heads = _swapped(given, layout).shape[1]
        summed = grad.reshape(len(grad), heads, -1, *grad.shape[2:]).sum(2)
        return _swapped(summed, layout).astype(given.dtype)

    wide = scale * d_scores @ k, scale * d_scores.mT @ q, weights.mT @ d_out
    grads = [by_group(grad, given) for grad, given in zip(wide, operands[:3], strict=True)]
    if params["variadic_args"][1]:
        bias = operands[3]
        shared = tuple(axis for axis in (0, 1) if bias.shape[axis] == 1)
        grads.append(d_scores.sum(shared, keepdims=True).astype(bias.dtype))
    return grads


def _scores(
    operands: Sequence[jax.Array],
    *,
    scale: float,
    variadic_args: tuple[bool, bool],
    mask_type: fused.MaskType,
    layout: int,
    sliding_window_length: int | None,
    score_mod_jaxpr: Any = None,
    **_: Any,
) -> tuple[jax.Array, ...]:
    """Queries, keys, values, masked scores and the mask, in float32 with heads before tokens."""
    bias, q_lengths, kv_lengths, *packed_or_paged = operands[3:10]
    if any(x.size for x in packed_or_paged) or score_mod_jaxpr or mask_type.name == "ALIBI":
        raise NotImplementedError("packing, paging, ALiBi and score_mod do not run on the CPU.")
    q, k, v = (_swapped(x, layout).astype(jnp.float32) for x in operands[:3])
    _check_rows(len(q), key=k, value=v)
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = scale * q @ k.mT
    if variadic_args[0]:
        if len(bias) != 1:
            _check_rows(len(q), bias=bias)
        scores += bias.astype(jnp.float32)
    asking, asked = jnp.arange(q.shape[2])[:, None], jnp.arange(k.shape[2])
    seen = jnp.ones(scores.shape[2:], bool)
    if "CAUSAL" in mask_type.name:
        seen &= asked <= asking
    if sliding_window_length:
        seen &= (asked <= asking) & (asked > asking - sliding_window_length)
    if "PADDING" in mask_type.name:
        _check_rows(len(q), q_seqlen=q_lengths, kv_seqlen=kv_lengths)
        seen &= (asking < q_lengths.reshape(-1, 1, 1, 1)) & (
            asked < kv_lengths.reshape(-1, 1, 1, 1)
        )
    return q, k, v, jnp.where(seen, scores, _HIDDEN), seen


def _swapped(x: jax.Array, layout: int) -> jax.Array:
    """From the kernel's layout to heads before tokens, or back."""
    return x if layout == fused.AttentionLayout.BNTH.value else x.swapaxes(1, 2)


def _check_rows(rows: int, **operands: jax.Array) -> None:
    """cuDNN would read the wrong memory where plain attention might broadcast."""
    for name, x in operands.items():
        if len(x) != rows:
            raise ValueError(f"the kernel got {rows} rows of queries and {len(x)} of {name}.")
