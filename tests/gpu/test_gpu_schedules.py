"""What XLA schedules for H100s. Nothing runs, so it needs the CUDA plugin and no GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpjax
from dpjax._inspect.h100 import imagined_mesh
from dpjax._inspect.hlo import compiled_collectives, overlapped
from dpjax._launch.resources import has_cuda_plugin

plugin = pytest.mark.skipif(not has_cuda_plugin(), reason="needs dpjax[explain]")
clusters = pytest.mark.parametrize("gpus", [8, 64])
LAYER = 4 << 20


def array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def layers(params, x):
    for w in params:
        x = jnp.tanh(x @ w)
    return x**2


def scanned(params, x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params)[0] ** 2


def schedule(gpus, loss_fn=layers, params=None, batch=None, **options):
    params = [array(1024, 1024)] * 6 if params is None else params
    init, step = dpjax.make_train_step(
        loss_fn, optax.sgd(0.1, 0.9), mesh=imagined_mesh(gpus), **options
    )
    lowered = step.lower(jax.eval_shape(init, params), batch or array(gpus * 4096, 1024))
    return compiled_collectives(lowered.compile().as_text())


def sent(collectives, kind):
    return sum(c.nbytes * c.times for c in collectives if c.kind == kind)


@plugin
@clusters
@pytest.mark.parametrize("options", [{}, {"accumulate": 3, "skip_nonfinite": True}], ids=str)
def test_buckets_travel_in_order_beside_the_backward_pass(gpus, options):
    found = schedule(gpus, **options)
    assert [c.scope for c in found] == [f"dpjax_bucket_{n}" for n in range(len(found))]
    assert 0 <= sent(found, "all-reduce") - 6 * LAYER < 100
    assert overlapped(found) > 0.6


@plugin
@clusters
@pytest.mark.parametrize("accumulate", [1, 2])
def test_layers_under_scan_overlap(gpus, accumulate):
    found = schedule(gpus, scanned, array(6, 1024, 1024), accumulate=accumulate)
    assert 0 <= sent(found, "all-reduce") - 6 * LAYER < 100
    assert overlapped(found) > 0.8


@plugin
@clusters
@pytest.mark.parametrize("wire", ["bf16", "fp16"])
def test_half_precision_halves_the_bytes(gpus, wire):
    found = schedule(gpus, compression=wire)
    assert 0 <= sent(found, "all-reduce") - 3 * LAYER < 100 and overlapped(found) > 0.6


@plugin
def test_a_long_bfloat16_sum_takes_two_levels():
    found = schedule(128, compression="bf16")
    assert sent(found, "all-gather") == 3 * LAYER == sent(found, "reduce-scatter") * 8 / 9


@plugin
@clusters
def test_powersgd_sends_only_factors(gpus):
    found = schedule(gpus, compression=dpjax.PowerSGD(4))
    assert len(found) == 3 and 0 <= sent(found, "all-reduce") - 6 * 2 * 1024 * 4 * 4 < 100


@plugin
@clusters
def test_a_sharded_optimizer_scatters_beside_the_backward_pass_and_gathers(gpus):
    found = schedule(gpus, shard_optimizer=True)
    assert sent(found, "reduce-scatter") == sent(found, "all-gather") == 6 * LAYER
    assert sent(found, "all-reduce") < 100 and overlapped(found) > 0.6


@plugin
@clusters
def test_a_sparse_table_never_travels_whole(gpus):
    ids, table = array(gpus * 32, dtype=np.int32), array(1 << 22, 64)
    found = schedule(gpus, lambda p, ids: p["t"][ids] ** 2, {"t": table}, ids, sparse=["t"])
    assert gpus * 32 * 256 <= max(c.nbytes for c in found) <= 4 * gpus * 32 * 260


@plugin
@clusters
def test_ragged_gathers_and_batch_norm_compile_with_their_gradients(gpus):
    def loss_fn(w, x, ctx):
        norm = dpjax.linen.BatchNorm(False, use_bias=False, use_scale=False)
        z = norm.apply({}, x @ w, mask=ctx.mask, mutable="batch_stats")[0]
        return z @ dpjax.all_gather_ragged(z, ctx.mask.sum(), ctx.axis).values.sum(0)

    found = schedule(gpus, loss_fn, array(16, 16), array(gpus * 8, 16))
    assert gpus * 8 * 64 <= max(c.nbytes for c in found) <= 2 * gpus * 8 * 64


@plugin
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_token_mean_compiles_to_the_collectives_of_a_weighted_loss(accumulate):
    def token_mean(params, x):
        return (layers(params, x) * (x > 0)).sum() / (x > 0).sum()

    found = schedule(8, token_mean, accumulate=accumulate)
    weighted = schedule(8, lambda p, x: dpjax.Output(layers(p, x), x > 0), accumulate=accumulate)
    assert [(c.kind, c.nbytes >> 10) for c in found] == [(c.kind, c.nbytes >> 10) for c in weighted]
    assert overlapped(found) > 0.6


@plugin
def test_in_batch_negatives_gather_the_embeddings_and_not_the_similarities():
    def info_nce(w, x):
        scores = (x @ w) @ jnp.tanh(x @ w).T
        return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(len(x))).mean()

    found = schedule(8, info_nce, array(16, 16), array(8 * 512, 16), global_batch=True)
    assert max(c.nbytes for c in found) == 8 * 512 * 16 * 4


@plugin
def test_explain_shows_a_cluster_that_is_not_there():
    init, step = dpjax.make_train_step(layers, optax.adam(0.1), shard_optimizer=True)
    state = init([np.zeros((1024, 1024))] * 4)
    table = str(step.explain(state, array(64 * 2048, 1024), gpus=64))
    assert "64 x NVIDIA H100" in table and "reduce-scatter" in table and "with compute" in table


@pytest.mark.parametrize("gpus", [0, 12, "8", 1 << 20])
def test_an_impossible_cluster_is_refused(gpus):
    with pytest.raises(ValueError, match="gpus="):
        imagined_mesh(gpus)


def test_a_missing_plugin_is_named(monkeypatch):
    monkeypatch.setattr("dpjax._inspect.h100.has_cuda_plugin", lambda: False)
    with pytest.raises(RuntimeError, match=r"dpjax\[explain\]"):
        imagined_mesh(8)


def test_a_start_and_done_that_block_do_not_count():
    text = """
%wrapped (p: f32[2]) -> f32[2] {
  %p = f32[2]{0} parameter(0)
  ROOT %sum = f32[2]{0} all-reduce(%p), to_apply=%add
}
ENTRY %main (x: f32[6]) -> f32[6] {
  %x = f32[6]{0} parameter(0)
  %a = f32[6]{0} all-reduce-start(%x), backend_config={"is_sync":true}
  %b = ((f32[2]), f32[2]) fusion-start(%x), kind=kCustom, calls=%wrapped
  %m = f32[6]{0} dot(%x, %x)
  %c = f32[6]{0} all-reduce-done(%a)
  ROOT %d = f32[2]{0} fusion-done(%b)
}"""
    assert [(c.nbytes, c.beside) for c in compiled_collectives(text)] == [(24, None), (8, 1)]
    assert overlapped(compiled_collectives(text)) == 0.25
