"""Which gradients are all-reduced when, and in which buckets."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpjax
from dpjax._collectives.buckets import plan_buckets
from dpjax._collectives.cost_model import bucket_limits
from dpjax._core.topology import link_of
from dpjax._execute.xla_options import compiler_options
from tests.oracle import assert_close, mesh_of, mine, normal, train_plainly

SGD = optax.sgd(0.5)


def planned(step, state, batch):
    return str(step.explain(state, batch)).split("compiled collective")[0]


def in_half(fn):
    return lambda p, x: fn(jax.tree.map(lambda w: w.astype(jnp.bfloat16), p), x).astype(float)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jax.checkpoint, in_half])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_buckets_follow_the_backward_pass_and_not_the_names(wrap, accumulate):
    def losses(params, x):
        for name in "cadb":
            x = jnp.tanh(x @ params[name])
        return x

    init, step = dpjax.make_train_step(wrap(losses), SGD, bucket_bytes=64, accumulate=accumulate)
    table = planned(step, init({name: normal(0, 4, 4) for name in "abcd"}), normal(1, 16, 4))
    assert re.findall(r"grads\['(.)'\]", table) == list("bdac")
    assert "loss.total" in table.strip().splitlines()[-1]


def stacked(params, x):
    def layer(x, own):
        return jnp.tanh(x @ own["w"] + own["b"]) @ params["shared"], None

    return jax.lax.scan(layer, x, params["layers"])[0] ** 2


STACKS = {
    "plain": (stacked, True),
    "jit": (lambda p, x: jax.jit(stacked)(p, jax.lax.map(jnp.sin, x)), True),
    "used again": (lambda p, x: stacked(p, x) + p["layers"]["w"].mean(), False),
    "remat around": (jax.checkpoint(stacked), jax.config.values.get("jax_remat3", False)),
}


@pytest.mark.everywhere
@pytest.mark.parametrize(
    ("name", "accumulate"), [*((name, 1) for name in STACKS), ("plain", 2), ("jit", 3)]
)
@pytest.mark.interpreters
def test_stacked_layers_are_reduced_inside_their_scan(name, accumulate):
    losses, inside = STACKS[name]
    params = {"layers": {"w": normal(0, 3, 8, 8) / 2, "b": normal(1, 3, 8)}}
    params["shared"], x = normal(2, 8, 8) / 3, normal(3, 13, 8)
    options = {"mesh": mesh_of(4), "bucket_bytes": 256, "accumulate": accumulate}
    init, step = dpjax.make_train_step(losses, SGD, **options)
    assert str(step.explain(init(params), mine(x))).count("3 x 256") == 2 * inside
    expected, _ = train_plainly(lambda p, x: losses(p, x).mean(), SGD, params, [x])
    assert_close(step(init(params), mine(x))[0].params, expected)


def test_the_last_micro_batch_is_outside_the_loop_and_sees_the_model_state():
    def loss_fn(w, x, ctx):
        return dpjax.Output((x * w).sum(1) * ctx.model_state, model_state=2 * ctx.model_state)

    options = {"mesh": mesh_of(2), "bucket_bytes": 8, "accumulate": 3, "global_batch": False}
    init, step = dpjax.make_train_step(loss_fn, optax.sgd(1.0), **options)
    state, x = init(np.zeros(5), model_state=1.0), normal(0, 6, 5)
    assert '"known_trip_count":{"n":"2"}' in step.lower(state, x).compile().as_text()
    state, _ = step(state, x)
    assert_close((state.params, state.model_state), (-(x.T * [1, 2, 4, 1, 2, 4]).mean(1), 8))


@pytest.mark.slow
def test_between_hosts_buckets_are_smaller_and_the_sum_is_the_same(monkeypatch):
    def losses(params, x):
        return sum(jnp.tanh(x @ w) for w in params)

    params, x = [normal(i, 512, 256) / 9 for i in range(8)], normal(9, 6, 512)
    expected, _ = train_plainly(lambda p, x: losses(p, x).mean(), SGD, params, [x])
    counts = []
    for per_host in (2, 1):
        link = link_of("cpu", 2, per_host)
        monkeypatch.setattr("dpjax._runtime.mesh.link_of", lambda *_, link=link: link)
        init, step = dpjax.make_train_step(losses, SGD, mesh=mesh_of(2))
        counts.append(planned(step, init(params), x).split("bucket")[1].count("all-reduce"))
        assert_close(step(init(params), x)[0].params, expected)
    assert counts == [1, 4]


@given(st.lists(st.integers(1, 1 << 26), min_size=1, max_size=40), st.sampled_from([2, 8, 1024]))
def test_auto_on_gpus_has_each_leaf_once_and_ends_small(counts, gpus):
    leaves = [jax.ShapeDtypeStruct((n,), np.float32) for n in [*counts, 3]]
    sizes = bucket_limits("auto", link_of("gpu", gpus), 4 * sum(counts))
    plan = plan_buckets(dict(enumerate(leaves)), sizes)
    assert sorted(i for bucket in plan for i in bucket.leaves) == list(range(len(leaves)))
    assert all(b.nbytes <= sizes.largest or len(b.leaves) == 1 for b in plan)
    assert len(counts) in plan[-1].leaves and plan[-1].nbytes <= sizes.last


def test_auto_makes_larger_buckets_where_latency_is_higher():
    for platform in ("cpu", "gpu"):
        sizes = [bucket_limits("auto", link_of(platform, n), 1 << 29).largest for n in (2, 8, 64)]
        assert sizes == sorted(set(sizes))


def test_in_a_chain_a_huge_last_leaf_goes_ahead_of_as_many_bytes():
    leaves = [jax.ShapeDtypeStruct((n << 18,), np.float32) for n in [10] * 20 + [100]]
    limits = bucket_limits("auto", link_of("gpu", 8), 300 << 20)
    plan = plan_buckets(dict(enumerate(leaves)), limits, chained=True)
    after = plan[[bucket.leaves for bucket in plan].index((20,)) + 1 :]
    assert sum(bucket.nbytes for bucket in after) == 100 << 20


def test_the_users_flags_win(monkeypatch):
    name = "xla_gpu_enable_latency_hiding_scheduler"
    ours = compiler_options("gpu")
    assert ours[name] and sum("pipeline" in x or "as_early" in x for x in ours) == 1
    jax.jit(lambda: 0, compiler_options=ours)()
    monkeypatch.setenv("XLA_FLAGS", f"--{name}=false --xla_disable_hlo_passes=dce")
    assert set(ours) - set(compiler_options("gpu")) == {name}
    for platform in ("cpu", "gpu"):
        assert "dce," in compiler_options(platform)["xla_disable_hlo_passes"]
    monkeypatch.setenv("DPJAX_SCHEDULING", "0")
    assert compiler_options("gpu") == {}


def test_equal_small_leaves_are_unpacked_by_one_kernel():
    def losses(params, x):
        return sum((w * x).sum(1) ** 2 for w in params[1:]) + params[0].sum()

    params, x = [normal(9, 3), *(normal(i, 5) for i in range(6))], normal(7, 8, 5)
    init, step = dpjax.make_train_step(losses, SGD)
    assert step.lower(init(params), x).as_text().count("stablehlo.dynamic_slice") >= 6
    expected, _ = train_plainly(lambda p, x: losses(p, x).mean(), SGD, params, [x])
    assert_close(step(init(params), x)[0].params, expected)
