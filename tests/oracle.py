"""Plain one-device JAX to compare with, and the helpers that let a test run in any job."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import dpjax


def mesh_of(devices):
    """`devices` devices in one process. In a job of several, all of the job's."""
    if dpjax.init().size > 1:
        return dpjax.init().mesh
    return Mesh(jax.devices()[:devices], ("data",))


def mine(batch):
    """This process's rows of a global batch. The shares are uneven."""
    world = dpjax.init()
    rows = len(jax.tree.leaves(batch)[0])
    cuts = np.ceil(rows * np.sqrt(np.arange(world.size + 1) / world.size)).astype(int)
    return jax.tree.map(lambda x: x[cuts[world.rank] : cuts[world.rank + 1]], batch)


def spread(tree, mesh):
    """A global array from each leaf, split along its first axis."""
    sharding = jax.NamedSharding(mesh, P("data"))
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__), tree
    )


def by_hand(data, mask, mesh):
    return dpjax.Batch(*spread((data, np.array(mask, bool)), mesh))


def on_each(fn, mesh, *stacked, check_vma=False):
    """`fn` on each device's entry of `stacked`; returns this process's devices' results."""

    def body(*args):
        return jax.tree.map(lambda x: x[None], fn(*jax.tree.map(lambda x: x[0], args)))

    specs = {"in_specs": P("data"), "out_specs": P("data"), "check_vma": check_vma}
    out = jax.jit(jax.shard_map(body, mesh=mesh, **specs))(*spread(stacked, mesh))
    return [
        jax.tree.map(lambda x, i=i: np.asarray(x.addressable_data(i))[0], out)
        for i in range(len(mesh.local_devices))
    ]


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def mlp_params():
    return {
        "w1": normal(1, 3, 8),
        "b1": normal(2, 8),
        "w2": normal(3, 8, 4),
        "unused": normal(4, 2),
    }


def mlp_batch(seed, rows):
    tokens = np.random.default_rng(seed).random((rows, 4)) < np.linspace(0.9, 0.1, rows)[:, None]
    return {"x": normal(seed, rows, 3), "y": normal(seed + 99, rows, 4), "tokens": tokens}


def mlp_errors(params, batch):
    x = batch["x"] / jnp.linalg.norm(batch["x"], axis=1, keepdims=True)  # NaN on a row of zeros.
    return (jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] - batch["y"]) ** 2


def mlp_loss(params, batch):
    return dpjax.Output(mlp_errors(params, batch), batch["tokens"])


def mlp_objective(params, batch):
    return (mlp_errors(params, batch) * batch["tokens"]).sum() / batch["tokens"].sum()


def train_plainly(objective, optimizer, params, batches):
    """The final parameters and each step's loss."""

    @jax.jit
    def step(params, opt_state, batch):
        loss, grads = jax.value_and_grad(objective)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    opt_state, losses = optimizer.init(params), []
    for batch in batches:
        params, opt_state, loss = step(params, opt_state, batch)
        losses.append(loss)
    return params, losses


def train(loss_fn, optimizer, params, batches, model_state=None, **options):
    init, step = dpjax.make_train_step(loss_fn, optimizer, **options)
    state, losses = init(params, model_state=model_state), []
    for batch in batches:
        state, metrics = step(state, mine(batch))
        losses.append(metrics["loss"])
    return state, losses


def assert_close(actual, expected, tolerance=1e-5):
    def check(path, a, b):
        where = jax.tree_util.keystr(path)
        assert np.shape(a) == np.shape(b), where
        a, b = (np.asarray(x).astype(complex) for x in (a, b))
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance, equal_nan=False, err_msg=where)

    jax.tree.map_with_path(check, actual, expected)


class Compilations:
    """Counts the programs that XLA compiles inside a `with` block."""

    def __enter__(self):
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self.listen)
        return self

    def __exit__(self, *_):
        jax.monitoring.unregister_event_duration_listener(self.listen)

    def listen(self, event, *_, **__):
        self.count += event.endswith("backend_compile_duration")
