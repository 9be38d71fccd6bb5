"""What XLA schedules for H100s. Nothing runs, so it needs the CUDA plugin and no GPU."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpjax
from benchmarks.gpu import fitting, sampling
from benchmarks.workloads import sampler, textbook
from benchmarks.workloads.large_decoders import Decoder
from dpjax._checkpoints.checksums import sums
from dpjax._core.cards import CARDS, card_named
from dpjax._execute.xla_options import starts_early
from dpjax._inspect import timeline
from dpjax._inspect.hlo import collectives_of, parse
from dpjax._inspect.imagined import QUICK_COMPILE, imagined_mesh
from dpjax._inspect.links import Cluster
from dpjax._launch.visible_gpus import has_cuda_plugin

plugin = pytest.mark.skipif(not has_cuda_plugin(), reason="needs dpjax[explain]")
clusters = pytest.mark.parametrize("gpus", [8, 64])
LAYER = 4 << 20


def array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def play(module, gpus, bandwidth, per_host=8):
    return timeline.play(module, Cluster(CARDS["H100"], gpus, min(gpus, per_host), bandwidth))


def layers(params, x):
    for w in params:
        x = jnp.tanh(x @ w)
    return x**2


def scanned(params, x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params)[0] ** 2


def in_bfloat16(loss_fn):
    def cast(tree):
        return jax.tree.map(lambda x: x.astype(jnp.bfloat16), tree)

    return lambda params, x: loss_fn(cast(params), cast(x)).astype(jnp.float32)


def compiled(
    gpus,
    loss_fn=layers,
    params=None,
    batch=None,
    how=QUICK_COMPILE,
    per_host=8,
    optimizer=None,
    **options,
):
    params = [array(1024, 1024)] * 6 if params is None else params
    init, step = dpjax.make_train_step(
        loss_fn,
        optimizer or optax.sgd(0.1, 0.9),
        mesh=imagined_mesh(gpus, gpus_per_host=per_host),
        **options,
    )
    lowered = step.lower(jax.eval_shape(init, params), batch or array(gpus * 32768, 1024))
    return parse(lowered.compile(how).as_text())


def schedule(*args, **options):
    return collectives_of(compiled(*args, **options))


def sent(module, kind):
    return sum(c.nbytes * c.times for c in collectives_of(module) if c.kind == kind)


def assert_hidden(module, gpus, share):
    """At 50 GB/s. An XLA that cannot be told to start collectives early hides less."""
    assert play(module, gpus, 50e9).most_in_flight <= 4
    assert play(module, gpus, 50e9).hidden > (share if starts_early() else 0.05)


@plugin
@clusters
@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "skip_nonfinite": True}], ids=str)
def test_buckets_overlap_with_the_backward_pass(gpus, options):
    module = compiled(gpus, **options)
    assert 0 <= sent(module, "all-reduce") - 6 * LAYER < 100
    assert_hidden(module, gpus, 0.7)


@plugin
@clusters
@pytest.mark.parametrize("accumulate", [1, 2])
def test_layers_under_scan_overlap(gpus, accumulate):
    module = compiled(gpus, scanned, array(6, 1024, 1024), accumulate=accumulate)
    assert 0 <= sent(module, "all-reduce") - 6 * LAYER < 100
    assert_hidden(module, gpus, 0.7)


@plugin
def test_a_collective_in_the_loss_leaves_the_buckets_overlapped():
    def loss_fn(params, x, ctx):
        x = x @ params[0]
        return layers(params[1:], x - dpjax.all_reduce(x.mean(0), ctx.axis))

    assert_hidden(compiled(8, loss_fn), 8, 0.6)


@plugin
def test_a_scanned_layer_of_few_kernels_hides_both_collectives():
    def loss_fn(params, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w[0]) @ w[1], None), x, params)[0] ** 2

    params = array(8, 1024, 4096), array(8, 4096, 1024)
    assert_hidden(compiled(8, in_bfloat16(loss_fn), params), 8, 0.7)


@plugin
def test_the_output_layer_overlaps_with_the_loop_before_it():
    def loss_fn(params, x):
        return (scanned(params[0], x) @ params[1]) ** 2

    module = compiled(8, loss_fn, (array(6, 1024, 1024), array(1024, 8192)))
    head = max(collectives_of(module), key=lambda c: c.nbytes)
    assert head.nbytes >= 8 * LAYER
    assert head.name not in play(module, 8, 50e9).waits or not starts_early()


@plugin
@clusters
@pytest.mark.parametrize("loss_fn", [layers, scanned])
def test_bfloat16_gradients_are_not_widened(gpus, loss_fn):
    params = array(8, 2048, 2048) if loss_fn is scanned else [array(2048, 2048)] * 8
    module = compiled(gpus, in_bfloat16(loss_fn), params, array(gpus * 32768, 2048))
    if starts_early():
        assert sent(module, "all-gather") == 16 * LAYER
        assert sent(module, "all-to-all") == (16 if gpus == 8 else 18) * LAYER
        assert sent(module, "all-reduce") < 100
    else:
        assert 0 <= sent(module, "all-reduce") - 32 * LAYER < 100


@plugin
@clusters
@pytest.mark.parametrize("wire", ["bf16", "fp16"])
def test_half_precision_halves_the_bytes(gpus, wire):
    module = compiled(gpus, compression=wire)
    assert 0 <= sent(module, "all-reduce") - 3 * LAYER < 100
    assert_hidden(module, gpus, 0.6)


@plugin
def test_a_long_bfloat16_sum_takes_two_levels():
    module = compiled(128, compression="bf16")
    assert sent(module, "all-gather") == 3 * LAYER == sent(module, "reduce-scatter") * 8 / 9


@plugin
def test_compiling_quickly_changes_no_time():
    quick, full = (play(compiled(8, how=how), 8, 50e9) for how in (QUICK_COMPILE, None))
    assert quick.step == full.step


@plugin
def test_without_the_schedule_less_is_hidden(monkeypatch):
    ours = play(compiled(8), 8, 50e9)
    monkeypatch.setenv("DPJAX_SCHEDULING", "0")
    assert play(compiled(8), 8, 50e9).exposed > ours.exposed


@plugin
@clusters
def test_powersgd_sends_only_factors(gpus):
    module = compiled(gpus, compression=dpjax.PowerSGD(4))
    assert len(collectives_of(module)) == 3
    assert 0 <= sent(module, "all-reduce") - 6 * 2 * 1024 * 4 * 4 < 100


@plugin
@clusters
def test_a_sharded_optimizer_scatters_beside_the_backward_pass_and_gathers(gpus):
    module = compiled(gpus, shard_optimizer=True)
    assert sent(module, "reduce-scatter") == sent(module, "all-gather") == 6 * LAYER
    assert sent(module, "all-reduce") < 100
    assert_hidden(module, gpus, 0.5)


@plugin
@clusters
def test_a_sparse_table_is_not_sent_whole_and_needs_no_loop_of_unknown_length(gpus):
    ids, table = array(gpus * 512, dtype=np.int32), array(1 << 22, 64)
    module = compiled(gpus, lambda p, ids: p["t"][ids] ** 2, {"t": table}, ids, sparse=["t"])
    assert sent(module, "all-gather") == gpus * 512 * 260 and len(collectives_of(module)) <= 3
    assert not play(module, gpus, 50e9).open_loops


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


@plugin
def test_in_batch_negatives_gather_the_embeddings_and_not_the_similarities():
    def info_nce(w, x):
        scores = (x @ w) @ jnp.tanh(x @ w).T
        return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(len(x))).mean()

    found = schedule(8, info_nce, array(16, 16), array(8 * 512, 16))
    assert max(c.nbytes for c in found) == 8 * 512 * 16 * 4


@plugin
@pytest.mark.parametrize("options", [{}, {"shard_params": 2}], ids=str)
@pytest.mark.parametrize(("gpus", "per_host"), [(16, 4), (8, 2)])
def test_no_more_leaves_a_host_than_in_a_ring_of_bfloat16(gpus, per_host, options):
    options = {"per_host": per_host} | dict.fromkeys(options, per_host)
    shapes = array(4, 2048, 2048), array(gpus * 8192, 2048)
    module = compiled(gpus, in_bfloat16(scanned), *shapes, **options)
    ring = 2 * (gpus - 1) / gpus * 8 * LAYER
    assert play(module, gpus, 50e9, per_host).host_bytes <= ring or not starts_early()


@plugin
def test_under_clipping_the_last_all_gather_is_beside_the_updates():
    def mixed(params, ids):
        table, *rest = (w.astype(jnp.bfloat16) for w in params)
        return layers(rest, table[ids]).astype(float)

    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))
    params = [array(4001, 2048)] + [array(2048, 2048)] * 4
    module = compiled(8, mixed, params, array(8 * 32768, dtype=np.int32), optimizer=clipped)
    last = collectives_of(module)[-1]
    if starts_early():
        assert last.kind == "all-gather" and last.name not in play(module, 8, None).waits


@plugin
@pytest.mark.parametrize("options", [{}, {"shard_params": True}], ids=str)
def test_each_gpu_runs_an_eighth_of_muons_iterations(options):
    def compute(optimizer):
        shapes = [array(2048, 2048)] * 8, array(8, 2048)
        return play(compiled(8, layers, *shapes, optimizer=optimizer, **options), 8, None).compute

    one_matrix = 5 * 3 * 2 * 2048**3 / 300e12
    assert (
        one_matrix
        < compute(optax.contrib.muon(0.1)) - compute(optax.sgd(0.1, 0.9))
        < 2 * one_matrix
    )


@plugin
@pytest.mark.parametrize(("depth", "times"), [(8, 1), (4096, 8)], ids=["fits", "too large"])
def test_sharded_weights_are_gathered_once_for_all_micro_batches_if_they_fit(depth, times):
    shapes, options = (array(depth, 2048, 2048), array(8 * 64, 2048)), {"shard_params": True}
    module = compiled(8, in_bfloat16(scanned), *shapes, accumulate=4, memory="79GiB", **options)
    assert sent(module, "all-gather") == pytest.approx(times * depth * 2 * LAYER, rel=0.01)
    assert not play(module, 8, None).open_loops


@plugin
def test_a_sharded_optimizer_reduces_scanned_layers_inside_their_loop():
    module = compiled(8, scanned, array(8, 1024, 1024), shard_optimizer=True)
    assert max(c.times for c in collectives_of(module) if c.kind == "reduce-scatter") > 1
    assert_hidden(module, 8, 0.4)


@plugin
@pytest.mark.parametrize(
    ("card", "options"), [("B200", {"shard_params": 2}), ("A100", {}), ("PCIe", {})], ids=str
)
def test_explain_compiles_cudnn_attention_for_any_card(card, options):
    def loss_fn(w, x):
        q = (x @ w).astype(jnp.bfloat16).reshape(*x.shape[:2], 8, 128)
        return jax.nn.dot_product_attention(q, q, q, implementation="cudnn").astype(float).mean()

    init, step = dpjax.make_train_step(loss_fn, optax.sgd(0.1), **options)
    state, batch = jax.eval_shape(init, array(1024, 1024)), array(8, 16384, 1024)
    text = str(step.explain(state, batch, gpus=8, card=card, gpus_per_host=4, bandwidth=25e9))
    assert f"2 hosts whose 4 x {card_named(card).name} share 25 GB/s" in text
    attention = 2 * 7 * 16384**2 * 1024 / card_named(card).flops
    assert 2 < float(re.search(r"\ncompute +([\d.]+) ms", text)[1]) / 1e3 / attention < 3


def sharded(gpus, loss_fn, params, **options):
    """The bytes of temporaries and the timeline of a step in bfloat16, on few rows."""
    options = {"mesh": imagined_mesh(gpus), "shard_params": True} | options
    init, step = dpjax.make_train_step(in_bfloat16(loss_fn), optax.sgd(0.1, 0.9), **options)
    lowered = step.lower(jax.eval_shape(init, params), array(gpus * 256, 4096))
    program = lowered.compile(QUICK_COMPILE)
    return program.memory_analysis().temp_size_in_bytes, parse(program.as_text())


@plugin
@pytest.mark.parametrize("options", [{}, {"compression": "bf16"}, {"shard_params": 8}], ids=str)
def test_sharded_layers_are_gathered_a_few_at_a_time_after_their_cast(options):
    whole = 48 * 4096 * 4096 * 2
    temporaries, module = sharded(64, scanned, array(48, 4096, 4096), **options)
    assert temporaries < 0.6 * whole
    assert 1.9 * whole < sent(module, "all-gather") < 2.4 * whole


@plugin
@pytest.mark.parametrize("compression", [None, "bf16"])
@pytest.mark.parametrize("gpus", [8, 16], ids=["one group", "hybrid"])
def test_a_sharded_stack_hides_its_collectives(gpus, compression):
    params, batch = array(16, 2048, 2048), array(gpus * 32768, 2048)
    options = {"shard_params": 8, "compression": compression}
    hidden = play(
        compiled(gpus, in_bfloat16(scanned), params, batch, **options), gpus, 300e9
    ).hidden
    assert hidden > (0.6 if starts_early() else 0.2)


@plugin
@pytest.mark.parametrize("frozen", [False, True])
def test_the_checksums_of_a_sharded_stack_need_no_memory(frozen):
    """They are the only program of a save or a restore."""
    sharding = jax.NamedSharding(imagined_mesh(16), jax.P(None, "data"))
    stack = jax.ShapeDtypeStruct((28, 3584, 18944), np.float32, sharding=sharding)
    program = sums.lower([stack] * 4, (None,) * 4, (frozen,) * 4).compile(QUICK_COMPILE)
    memory = program.memory_analysis()
    assert memory.temp_size_in_bytes < 0.01 * memory.argument_size_in_bytes


@plugin
def test_explain_shows_a_cluster_that_is_not_there():
    init, step = dpjax.make_train_step(layers, optax.adam(0.1), shard_optimizer=True)
    state = init([np.zeros((1024, 1024))] * 4)
    batch = array(64 * 2048, 1024)
    fast, slow = (str(step.explain(state, batch, gpus=64, bandwidth=x)) for x in (None, 12e9))
    for words in (
        "64 x NVIDIA H100",
        "share 400 GB/s, not a measurement",
        "33.0 MB",
        "of 57.6 GiB.",
    ):
        assert words in fast
    assert "12 GB/s" in slow and "most of all behind the" in slow
    fast, slow = (float(re.search(r"\nstep +([\d.]+) ms", x)[1]) for x in (fast, slow))
    assert fast < 33e6 / 12e9 * 1e3 < slow
    assert "does not fit" in str(step.explain(state, array(1 << 23, 1024), gpus=1))
    for bandwidth in (50, "50e9", float("nan")):
        with pytest.raises(ValueError, match="for 400 Gbit/s, 50e9"):
            step.explain(state, batch, gpus=8, bandwidth=bandwidth)
    with pytest.raises(ValueError, match="Pass gpus= too"):
        step.explain(state, batch, bandwidth=50e9)
    with pytest.raises(ValueError, match="Pass gpus= too"):
        step.explain(state, batch, gpus_per_host=4)


@pytest.mark.parametrize("gpus", [0, 12, "8", 1 << 20])
def test_an_impossible_cluster_is_refused(gpus):
    with pytest.raises(ValueError, match="gpus="):
        imagined_mesh(gpus)


def test_a_missing_plugin_is_named(monkeypatch):
    monkeypatch.setattr("dpjax._inspect.imagined.has_cuda_plugin", lambda: False)
    with pytest.raises(RuntimeError, match=r"dpjax\[explain\]"):
        imagined_mesh(8)


def test_a_plugin_that_did_not_load_is_named(monkeypatch):
    def missing(**_):
        raise NotImplementedError("topology not implemented for cuda")

    monkeypatch.setattr("dpjax._inspect.imagined.has_cuda_plugin", lambda: True)
    monkeypatch.setattr("jax.experimental.topologies.get_topology_desc", missing)
    with pytest.raises(RuntimeError, match="JAX_PLATFORMS=cpu"):
        imagined_mesh(8)


@plugin
@pytest.mark.slow
def test_sampling_holds_the_weights_once_in_bfloat16():
    shapes = sampler.shapes(layers=16, width=2048, inner=8192, keys=256, vocabulary=32768)
    found = sampling.figures(shapes, "while_loop")
    assert found.gathered == pytest.approx(found.whole_in_bfloat16, rel=1e-3)
    # A second copy, or one in float32, would make it 2. jax 0.10 needs 1.27 at this size.
    assert 1 < (found.peak - found.shards) / found.whole_in_bfloat16 < 1.4
    assert found.largest_float32 < 4 * shapes["table"].size


@plugin
def test_two_micro_batches_halve_the_activations():
    def activations(accumulate):
        init, step = dpjax.make_train_step(layers, optax.sgd(0.1), accumulate=accumulate)
        state = jax.eval_shape(init, [array(1024, 1024)] * 12)
        return step.explain(state, array(8 * 32768, 1024), gpus=8).memory["activations"]

    assert activations(2) < 0.6 * activations(1)


@plugin
def test_a_decoder_with_cudnn_fits_a_quarter_of_what_it_needs():
    model = textbook.decoder(Decoder(8, 512, 2048, 4, fused=True), 16_384)
    written, _ = fitting.explained(model, memory=math.inf)
    fitted, compiles = fitting.explained(model, memory=written.peak_bytes // 4)
    assert fitted.fits and fitted.peak_bytes <= written.peak_bytes // 4 and compiles <= 4
    assert not fitted.choices["shard_params"] and "utilisation" in str(fitted)
    assert written.flops < fitted.flops < 1.4 * written.flops
