"""`memory=` on CPUs: the resident memory under a tight limit, and the cost of a loose one."""

import functools
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil

import dpjax
from benchmarks.harness import driver

PROCESSES, STEPS, ROWS = 2, 2, 8
TOKENS, WIDTH, LAYERS, VOCABULARY = 1024, 64, 8, 16384
OPTIMIZER = optax.sgd(0.1, 0.9)


def make_params() -> dict[str, Any]:
    keys = iter(jax.random.split(jax.random.key(0), 4))
    shapes = {"qkv": (3, WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    layers = {name: jax.random.normal(next(keys), (LAYERS, *x)) / 16 for name, x in shapes.items()}
    return {"layers": layers, "table": jax.random.normal(next(keys), (VOCABULARY, WIDTH)) / 8}


def loss_fn(params: Any, tokens: jax.Array) -> jax.Array:
    def layer(x: jax.Array, p: Any) -> tuple[jax.Array, None]:
        q, k, v = ((x @ w).reshape(*x.shape[:2], 4, -1) for w in p["qkv"])
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        return x + jax.nn.gelu(x @ p["up"]) @ p["down"], None

    x = jax.lax.scan(layer, params["table"][tokens], params["layers"])[0]
    logits = x @ params["table"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


def batch(step: int) -> np.ndarray:
    return np.random.default_rng(step).integers(VOCABULARY, size=(ROWS, TOKENS), dtype=np.int32)


def work(folder: Path, memory: int) -> None:
    world = dpjax.init()
    dpjax.host.barrier()
    idle = psutil.Process().memory_info().rss
    init, step = dpjax.make_train_step(loss_fn, OPTIMIZER, memory=memory)
    state = init(make_params)
    for number in range(STEPS):
        state, _ = step(state, np.split(batch(number), PROCESSES)[world.rank])
    params = jax.device_get(jax.tree.leaves(state.params))
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    (folder / f"{world.rank}.json").write_text(json.dumps(peak - idle))
    np.savez(folder / f"{world.rank}.npz", *params)


def on_one_device() -> list[jax.Array]:
    params = make_params()
    opt_state, gradient = OPTIMIZER.init(params), jax.jit(jax.grad(loss_fn))
    for number in range(STEPS):
        updates, opt_state = OPTIMIZER.update(gradient(params, batch(number)), opt_state)
        params = optax.apply_updates(params, updates)
    return jax.tree.leaves(params)


def first_step_seconds(memory: str | None) -> float:
    jax.clear_caches()
    init, step = dpjax.make_train_step(loss_fn, optax.adamw(1e-3), memory=memory)
    state, start = init(make_params), time.perf_counter()
    jax.block_until_ready(step(state, batch(0)[:2, :16]))
    return time.perf_counter() - start


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    init, step = dpjax.make_train_step(loss_fn, OPTIMIZER)
    own_rows = batch(0)[: ROWS // PROCESSES]
    written = step.explain(jax.eval_shape(lambda: init(make_params)), own_rows).peak_bytes
    memory = written // 4
    with tempfile.TemporaryDirectory() as folder:
        job = ["run", "-n", str(PROCESSES), "-m", "benchmarks.sharded.resident", "work", folder]
        subprocess.run([sys.executable, "-m", "dpjax", *job, str(memory)], check=True)
        used = max(json.loads(file.read_text()) for file in Path(folder).glob("*.json"))
        pairs = zip(np.load(f"{folder}/0.npz").values(), on_one_device(), strict=True)
        error = max(float(jnp.abs(ours - theirs).max()) for ours, theirs in pairs)
    timers = {str(x): functools.partial(first_step_seconds, x) for x in ("64GiB", None)}
    times = driver.interleave(timers, 3 if args.quick else 11)
    figures = {
        "As written, MiB": written / 2**20,
        "memory=, MiB": memory / 2**20,
        "Peak resident above idle, MiB": used / 2**20,
        "That, over memory=": used / memory,
        "Largest difference from one device": error,
        "First step under a limit that it fits, over none": driver.ratio(*times.values()),
    }
    driver.report("resident", args.out, {"A decoder": {f"{PROCESSES} processes": figures}})


if __name__ == "__main__":
    if sys.argv[1:2] == ["work"]:
        work(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        main()
