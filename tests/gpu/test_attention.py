"""A decoder with cuDNN attention, dropout and a token mean, on H100s and on this host's GPUs."""

import sys

import jax
import numpy as np
import optax
import pytest

import dpjax
from benchmarks.gpu import attention
from benchmarks.gpu.attention import LAYOUTS, SMALL, compiled, flops, gathers
from dpjax._inspect.imagined import imagined_mesh
from dpjax._jaxpr import work
from dpjax._launch.visible_gpus import has_cuda_plugin
from dpjax._runtime.compat import absent_cudnn
from tests.gpu.test_gpu import GPUS, ON_GPUS
from tests.jobs import ROOT, finish, start

plugin = pytest.mark.skipif(not has_cuda_plugin(), reason="needs dpjax[explain]")
layouts = pytest.mark.parametrize("shard_params", LAYOUTS.values(), ids=LAYOUTS)


@plugin
@layouts
def test_no_activation_is_gathered(shard_params):
    ours, theirs = (gathers(compiled(SMALL, shard_params, form)) for form in (False, True))
    assert not ours["activations"]
    assert bool(ours["parameters"]) == shard_params
    # XLA may merge gathers under the name of one of them.
    assert sum(map(sum, ours.values())) <= sum(map(sum, theirs.values()))


@plugin
@layouts
def test_the_flops_are_those_of_the_per_device_form(shard_params):
    ours, theirs = (flops(compiled(SMALL, shard_params, form)) for form in (False, True))
    assert ours.total() <= 1.03 * theirs.total()
    assert ours["attention"] == theirs["attention"]
    # Fusion may repeat a draw. The bits of all GPUs' rows would be eight times as many.
    assert ours["elementwise, on bits"] < 2 * theirs["elementwise, on bits"]


@plugin
def test_the_count_has_every_layer_the_kernel_and_the_random_bits():
    counts, tokens = flops(compiled(SMALL, False, True)), SMALL.rows * SMALL.tokens
    numbers = tokens * SMALL.width
    # Forward twice, for the checkpoint, which has no use for the last product. Backward once.
    # A query sees half of the keys.
    assert counts["attention"] == (2 + 2 + 5) * SMALL.layers * numbers * SMALL.tokens
    columns = SMALL.layers * (4 * 12 - 4) * SMALL.width + 3 * SMALL.vocabulary
    assert counts["products"] == 2 * numbers * columns
    assert counted_for_the_progress_bar() == counts["attention"] + counts["products"]
    # Two draws in a layer, each of 20 rounds with a rotation and an xor.
    assert counts["elementwise, on bits"] >= 2 * SMALL.layers * numbers * 20 * 2


def counted_for_the_progress_bar():
    init, step = dpjax.make_train_step(attention.token_mean, optax.sgd(0.1), mesh=imagined_mesh(8))
    shape = 8 * SMALL.rows, SMALL.tokens
    dtypes = {"ids": np.int32, "targets": np.int32, "real": bool}
    batch = {name: jax.ShapeDtypeStruct(shape, dtype) for name, dtype in dtypes.items()}
    with absent_cudnn((9, 0)):
        traced, _ = step._function.trace(jax.eval_shape(init, attention.shapes(SMALL)), batch)
    return work.flops(traced.jaxpr)


def compare_with_plain_jax():
    """On all devices of this process, with a padded batch, against one device without cuDNN."""
    rng, key = np.random.default_rng(0), jax.random.key(1)
    params = jax.tree.map(
        lambda x: rng.normal(0, SMALL.width**-0.5, x.shape).astype(x.dtype), attention.shapes(SMALL)
    )
    ids, targets = rng.integers(SMALL.vocabulary, size=(2, 13, SMALL.tokens), dtype=np.int32)
    real = np.arange(SMALL.tokens) < np.linspace(SMALL.tokens, 4, 13)[:, None]
    batch = {"ids": ids, "targets": targets, "real": real}

    def objective(params):
        return (attention.token_losses(params, batch, key, "xla") * real).sum() / real.sum()

    loss, expected = jax.jit(jax.value_and_grad(objective))(params)
    output, grads = dpjax.value_and_grad(attention.token_mean)(params, batch, key=key)
    np.testing.assert_allclose(output.loss, loss, rtol=2e-3)
    errors = jax.tree.map(
        lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), *jax.device_get((grads, expected))
    )
    assert all(error < 0.05 for error in jax.tree.leaves(errors)), errors


@pytest.mark.gpu
@pytest.mark.skipif(not GPUS, reason="needs a GPU and dpjax[cuda]")
def test_the_real_kernel_gives_the_one_device_result():
    """In a process of its own, since this one has only the CPU."""
    script = f"import {__name__} as test; test.compare_with_plain_jax()"
    command = sys.executable, "-W", "error::UserWarning", "-c", script
    status, output = finish(start(*command, cwd=ROOT, **ON_GPUS))
    assert status == 0, output
