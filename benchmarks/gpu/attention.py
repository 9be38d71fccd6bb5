"""A decoder with cuDNN attention, dropout and a token mean on 8 H100s, beside its per-device form.

It compiles, and needs no GPU. XLA's own cost analysis counts a loop's body once and a custom call
as nothing, so FLOPs are counted here from one GPU's optimized program, with each loop's body as
often as it runs:

- products: 2 for each multiply-add of a matrix product.
- attention: the same by the kernel's shapes, for 2 products forward and 5 backward, halved for
  the causal mask.
- elementwise: 1 for each number that an arithmetic, logical or comparing operation makes or that
  a reduction reads, integers too. That includes the random bits, and whatever fusion repeats.
"""

import collections
import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import dpjax
from benchmarks.gpu import cudnn
from benchmarks.harness import driver
from dpjax._inspect import kernel_time
from dpjax._inspect.hlo import Instruction, Module, collectives_of, parse
from dpjax._inspect.imagined import QUICK_COMPILE, imagined_mesh

GPUS, HEAD, KEPT = 8, 64, 0.9
LAYOUTS = {"replicated": False, "shard_params": True}
_OWN = re.compile("dpjax_params|dpjax_bucket")
_BITWISE = {"xor", "or", "shift-left", "shift-right-logical"}  # Half of the work of Threefry.
_ELEMENTWISE = _BITWISE | {"add", "subtract", "multiply", "divide", "remainder", "negate", "abs"}
_ELEMENTWISE |= {"and", "not", "compare", "select", "clamp", "maximum", "minimum", "power"}
_ELEMENTWISE |= {"exponential", "log", "logistic", "tanh", "erf", "sqrt", "rsqrt"}


class Decoder(NamedTuple):
    layers: int
    width: int
    vocabulary: int
    tokens: int
    rows: int
    """On each GPU."""


LARGE = Decoder(layers=24, width=2048, vocabulary=32000, tokens=2048, rows=4)
SMALL = Decoder(layers=3, width=256, vocabulary=512, tokens=128, rows=2)
"""So narrow that the bits of other GPUs' rows would add a tenth to its FLOPs."""


def shapes(model: Decoder) -> dict[str, Any]:
    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    d = model.width
    layer = {"qkv": (d, 3 * d), "out": (d, d), "up": (d, 4 * d), "down": (4 * d, d)}
    return {
        "table": array(model.vocabulary, d),
        "layers": {name: array(model.layers, *shape) for name, shape in layer.items()},
        "head": array(d, model.vocabulary),
    }


def token_losses(
    params: Any, batch: Any, key: jax.Array, implementation: Any = "cudnn"
) -> jax.Array:
    """Scanned layers under `jax.checkpoint`, in bfloat16 from float32 parameters."""

    def norm(x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype)

    def dense(x: jax.Array, w: jax.Array) -> jax.Array:
        return x @ w.astype(x.dtype)

    def dropout(x: jax.Array, key: jax.Array) -> jax.Array:
        return jnp.where(jax.random.bernoulli(key, KEPT, x.shape), x / KEPT, 0)

    def layer(x: jax.Array, own: Any) -> tuple[jax.Array, None]:
        p, keys = own
        qkv = jnp.unstack(dense(norm(x), p["qkv"]).reshape(*x.shape[:2], 3, -1, HEAD), axis=2)
        h = jax.nn.dot_product_attention(*qkv, is_causal=True, implementation=implementation)
        x += dropout(dense(h.reshape(x.shape), p["out"]), keys[0])
        return x + dropout(dense(jax.nn.gelu(dense(norm(x), p["up"])), p["down"]), keys[1]), None

    first, rest = jax.random.split(key)
    stack = params["layers"], jax.random.split(rest, (len(params["layers"]["out"]), 2))
    x = dropout(params["table"][batch["ids"]].astype(jnp.bfloat16), first)
    x, _ = jax.lax.scan(jax.checkpoint(layer, prevent_cse=False), x, stack)
    logits = dense(norm(x), params["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])


def token_mean(params: Any, batch: Any, ctx: dpjax.Context) -> jax.Array:
    """As it is written for one device."""
    return (token_losses(params, batch, ctx.key) * batch["real"]).sum() / batch["real"].sum()


def weighted(params: Any, batch: Any, ctx: dpjax.Context) -> dpjax.Output:
    """The same, in a form that each device can run on its rows as it stands."""
    return dpjax.Output(token_losses(params, batch, ctx.key), batch["real"])


@functools.cache
def compiled(model: Decoder, shard_params: bool, per_device: bool) -> Module:
    array = functools.partial(jax.ShapeDtypeStruct, (GPUS * model.rows, model.tokens))
    batch = {"ids": array(jnp.int32), "targets": array(jnp.int32), "real": array(bool)}
    loss_fn, options = (weighted, {"global_batch": False}) if per_device else (token_mean, {})
    with cudnn.traceable():
        init, step = dpjax.make_train_step(
            loss_fn,
            optax.adamw(1e-4),
            mesh=imagined_mesh(GPUS),
            shard_params=shard_params,
            **options,
        )
        return parse(
            step.lower(jax.eval_shape(init, shapes(model)), batch).compile(QUICK_COMPILE).as_text()
        )


def _executed(module: Module, computation: str = "ENTRY") -> Iterator[tuple[Instruction, int]]:
    """Each instruction and how often it runs. A loop of unknown length counts as one round."""
    for op in module[computation]:
        yield op, 1
        for name in () if op.opcode.endswith("-done") else op.called:
            yield from ((x, times * (op.trips or 1)) for x, times in _executed(module, name))


def flops(module: Module) -> collections.Counter[str]:
    """One GPU's, by kind."""
    counts: collections.Counter[str] = collections.Counter()
    for op, times in _executed(module):
        if op.opcode in _ELEMENTWISE:
            kind = "elementwise, on bits" if op.opcode in _BITWISE else "elementwise, other"
            counts[kind] += times * math.prod(op.results[0].shape)
        elif op.opcode in ("reduce", "reduce-window"):
            counts["elementwise, other"] += times * math.prod(op.operands[0].results[0].shape)
        elif count := kernel_time.flops(op):
            counts["attention" if kernel_time.is_attention(op) else "products"] += times * count
    return counts


def gathers(module: Module) -> dict[str, list[int]]:
    """The bytes of each all-gather that a step runs, by what is gathered.

    dpjax names the collectives that move parameters or sum gradients. Any other is of activations,
    and so is all of one that XLA has merged with such a gather.
    """
    attributes = {op.name: op.attributes for ops in module.values() for op in ops}
    found: dict[str, list[int]] = {"parameters": [], "gradients": [], "activations": []}
    for c in collectives_of(module):
        if c.kind == "all-gather":
            # A merged one is named "shared/(first:second)".
            name = attributes[c.name].partition('op_name="')[2].partition('"')[0]
            shared, _, parts = name.partition("/(")
            named = all(_OWN.search(shared + part) for part in parts.split(":"))
            kind = "parameters" if "dpjax_params" in name else "gradients"
            found[kind if named else "activations"] += [c.nbytes] * c.times
    return found


def compare(model: Decoder, shard_params: bool) -> dict[str, dict[str, str]]:
    """The columns of a table."""
    modules = {"default": False, "per device": True}
    counts, columns = {}, {}
    for name, per_device in modules.items():
        module = compiled(model, shard_params, per_device)
        work = flops(module)
        counts[name] = dict(sorted(work.items())) | {"in all": work.total()}
        columns[name] = {f"GFLOPs, {kind}": f"{n / 1e9:,.2f}" for kind, n in counts[name].items()}
        for kind, sizes in gathers(module).items():
            columns[name][f"all-gathers of {kind}"] = f"{len(sizes)}, {sum(sizes) / 1e6:,.1f} MB"
    ours, theirs = counts.values()
    return columns | {"ratio": {f"GFLOPs, {k}": f"{ours[k] / theirs[k]:.4f}" for k in ours}}


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    model = SMALL if args.quick else LARGE
    print(f"{__doc__}\n{model}")
    tables = {f"One GPU, {name}": compare(model, shard) for name, shard in LAYOUTS.items()}
    driver.report("attention", args.out, tables, versions=[f"jax {jax.__version__}"])


if __name__ == "__main__":
    main()
