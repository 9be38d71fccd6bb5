"""The runs whose checkpoints are kept, for the script that wrote them and the tests alike."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dpjax
from tests.flax_nnx import need_nnx
from tests.oracle import mesh_of

FOLDER = Path(__file__).parent / "checkpoints"


def noise(seed, *shape):
    """From the generator whose stream NumPy promises never to change."""
    return np.random.RandomState(seed).normal(size=shape).astype(np.float32)


def batch(number):
    """Eleven rows, so that both three and four devices pad."""
    ids = np.random.RandomState(number).randint(12, size=11) * 7
    return {"x": noise(number, 11, 12), "y": noise(50 + number, 11), "ids": ids}


class Run(NamedTuple):
    loss_fn: Callable[..., Any]
    optimizer: optax.GradientTransformation
    params: Any
    model_state: Any = None
    options: Any = None


def dense():
    """Four devices split `w` by rows and `u` by columns. No axis of `v` divides by 3 or 4."""
    return {"w": noise(1, 12, 5) / 3, "u": noise(2, 5, 12) / 3, "v": noise(3, 5, 7), "b": 0.5}


def dense_errors(params, rows):
    hidden = jnp.tanh(rows["x"] @ params["w"])
    guess = (hidden @ params["u"]).mean(1) + jnp.tanh(hidden @ params["v"]).mean(1) + params["b"]
    return (guess - rows["y"]) ** 2


def plain():
    def loss_fn(params, rows, ctx):
        count = jax.lax.psum(ctx.mask.sum(), ctx.axis)
        mean = jax.lax.psum(ctx.mask @ rows["x"], ctx.axis) / count
        old = ctx.model_state
        new = old | {"mean": 0.9 * old["mean"] + 0.1 * mean, "rows": old["rows"] + count}
        centred = rows | {"x": rows["x"] - old["mean"]}
        return dpjax.Output(dense_errors(params, centred), model_state=new)

    model_state = {
        "mean": np.zeros(12, np.float32),
        "rows": np.int32(0),
        "frozen": jnp.arange(3, dtype=jnp.bfloat16),
        "key": jax.random.key(5),
    }
    return Run(loss_fn, optax.adam(0.01), dense(), model_state)


def sharded():
    return Run(dense_errors, optax.adam(0.01), dense(), options={"shard_optimizer": True})


def sparse():
    def loss_fn(params, rows):
        return (params["embed"]["table"][rows["ids"]] @ params["w"] - rows["y"]) ** 2

    params = {"embed": {"table": noise(1, 80, 2)}, "w": noise(2, 2)}
    return Run(loss_fn, optax.adam(0.01), params, options={"sparse": ["embed/table"]})


def powersgd():
    """Compressed leaves of one shape lie on both sides of the tenth, so a mix-up shows."""

    def loss_fn(params, rows):
        x = rows["x"]
        for layer in [*params["blocks"], params["head"]["last"]]:
            x = jnp.tanh(x @ layer["kernel"] * layer["gain"] + layer["bias"])
        return ((x @ params["head"]["narrow"]).sum(1) - rows["y"]) ** 2

    def layer(n):
        return {"kernel": noise(n, 12, 12) / 3, "bias": noise(n + 10, 12) / 9, "gain": 1.0}

    head = {"last": layer(4), "narrow": noise(5, 12, 2) / 3}
    params = {"blocks": [layer(1), layer(2), layer(3)], "head": head}
    return Run(loss_fn, optax.sgd(0.05, 0.5), params, options={"compression": dpjax.PowerSGD(1)})


def powersgd_overwrite():
    """The release compressed the leaf under Flax's special key as it did any other."""

    def loss_fn(params, rows):
        return ((jnp.tanh(rows["x"] @ params["v"]) @ params["w"].T).mean(1) - rows["y"]) ** 2

    params = {
        "_overwrite_with_gradient": {"history": noise(1, 12, 32)},
        "v": noise(2, 12, 32) / 3,
        "w": noise(3, 12, 32),
    }
    return Run(loss_fn, optax.sgd(0.1), params, options={"compression": dpjax.PowerSGD(2)})


def nnx():
    flax = need_nnx()

    class Model(flax.Module):
        def __init__(self, rngs):
            self.first = flax.Linear(12, 4, rngs=rngs)
            self.norm = dpjax.nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
            self.last = flax.Linear(4, 1, rngs=rngs)

    def errors(model, rows, ctx):
        hidden = model.norm(jnp.tanh(model.first(rows["x"])), mask=ctx.mask)
        return (model.last(hidden)[:, 0] - rows["y"]) ** 2

    loss_fn, params, model_state = dpjax.nnx.split(Model(flax.Rngs(0)), errors)
    return Run(loss_fn, optax.sgd(0.05, 0.5), params, model_state)


RUNS = {run.__name__: run for run in (plain, sharded, sparse, powersgd, powersgd_overwrite, nnx)}


def start(name, devices, seed=0, **changes):
    """The first state of a run, and its step."""
    run = RUNS[name]()
    options = {"mesh": mesh_of(devices), "donate": False} | (run.options or {}) | changes
    init, step = dpjax.make_train_step(run.loss_fn, run.optimizer, **options)
    return init(run.params, model_state=run.model_state, seed=seed), step


@functools.cache
def unsharded():
    return start("sharded", 4, shard_optimizer=False)[0]


def values(name, state, scratch):
    """The public leaves by name. A sharded optimizer's are read as the manual says to."""
    if name == "sharded":
        dpjax.Checkpoints(scratch).save(state)
        state = dpjax.Checkpoints(scratch).restore(unsharded())

    def array(x):
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.key_data(x)
        return np.asarray(x).view(np.uint16) if x.dtype == jnp.bfloat16 else np.asarray(x)

    return {
        field + jax.tree_util.keystr(path): array(x)
        for field in ("params", "opt_state", "model_state", "step", "key")
        for path, x in jax.tree.leaves_with_path(getattr(state, field))
    }
