"""`memory=`: what is chosen, what is said, and what is refused."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dpjax
from dpjax._core.sizes import check_bytes
from dpjax._memory.search import fastest_that_fits
from tests.memory.losses import check, decoder, make_batch, make_params
from tests.oracle import Compilations, assert_close, mesh_of, mine, normal, train_plainly

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
AS_WRITTEN = {
    "shard_optimizer": False,
    "shard_params": False,
    "accumulate": 1,
    "recompute": False,
    "tile_bytes": False,
}
LAYER = 4 * 128 * 128
MODEL = 16 * LAYER


def layers(params, x):
    x = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])[0]
    return ((x[:, :127] - params["odd"]) ** 2).mean()


def heavy():
    """A model whose state is larger than its activations."""
    return {"layers": normal(0, 16, 128, 128) / 11, "odd": normal(1, 127)}


def built(memory, loss=layers, optimizer=None, **options):
    optimizer = optimizer or optax.adam(1e-3, eps=1e-3)
    return dpjax.make_train_step(loss, optimizer, mesh=mesh_of(4), memory=memory, **options)


def is_sharded(tree):
    return not all(x.is_fully_replicated for x in jax.tree.leaves(tree))


def test_a_step_that_fits_is_compiled_once_and_left_alone(capsys):
    batch, texts = normal(2, 8, 128), []
    for memory in (None, "1GiB"):
        init, step = built(memory)
        state, placed = init(heavy()), dpjax.shard(batch, mesh=mesh_of(4))
        texts.append(step.lower(state, placed).as_text())
        with Compilations() as compiled:
            state, _ = step(step(state, placed)[0], placed)
        assert compiled.count == 1
    assert texts[0] == texts[1] and not capsys.readouterr().err
    assert step.explain(state, batch).choices == AS_WRITTEN


@pytest.mark.slow
@pytest.mark.everywhere
def test_a_decoder_fits_a_quarter_and_equals_one_device(capsys):
    def loss_fn(params, batch):
        return decoder(params, batch, None)

    batch, params = make_batch(8), make_params(8)
    init, step = dpjax.make_train_step(loss_fn, optax.sgd(0.5, 0.5), mesh=mesh_of(2))
    limit = step.explain(init(params), dpjax.shard(mine(batch), mesh=mesh_of(2))).peak_bytes // 4
    step, state = check(decoder, rows=(8, 8, 7), params=params, memory=limit)
    found = step.explain(state, dpjax.shard(mine(batch), mesh=mesh_of(2)))
    assert found.fits and found.peak_bytes <= limit and found.choices["recompute"]
    said = capsys.readouterr().err.splitlines()
    assert len(said) == dpjax.init().is_main
    for line in said:  # The keywords in that line give the same plan.
        keywords = eval("dict({})".format(re.search(r"uses (.*)\. Pass", line)[1]))
        assert AS_WRITTEN | keywords == found.choices


@pytest.mark.parametrize(
    ("models", "sharded"), [(4.2, (False, False)), (3, (False, True)), (1.5, (True, True))]
)
def test_init_keeps_the_parameters_whole_while_they_fit(models, sharded):
    state = built(models * MODEL)[0](heavy())
    assert (is_sharded(state.params), is_sharded(state.opt_state)) == sharded


@pytest.mark.slow
@pytest.mark.everywhere
def test_a_step_shards_the_state_if_the_batch_needs_the_room(tmp_path):
    batches, optimizer = [normal(i, 1024, 128) for i in range(3)], optax.adam(1e-3, eps=1e-3)
    expected, _ = train_plainly(layers, optimizer, heavy(), batches)
    init, step = built(6 * MODEL, accumulate=1)
    state = init(heavy())
    assert not is_sharded(state.opt_state)
    for batch in batches:
        state, _ = step(state, mine(batch))
    assert is_sharded(state.opt_state)
    whole = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh_of(4), jax.P()))
    assert_close(whole(state.params), expected)


@pytest.mark.slow
def test_a_moved_state_may_pass_through_the_users_jit():
    init, step = built(6 * MODEL, accumulate=1)
    same, batch = jax.jit(lambda state: state), normal(0, 1024, 128)
    state = same(init(heavy()))
    function, state, placed = step._fitter.for_call(state, batch, None)
    with Compilations() as compiled:
        state, _ = function(state, placed)[0]
    assert not compiled.count  # The search has compiled it.
    state, _ = step(same(state), batch)
    with Compilations() as compiled:
        state, _ = step(same(state), batch)
    assert is_sharded(state.opt_state) and not compiled.count


@pytest.mark.slow
def test_a_refused_batch_leaves_the_state_where_it_was():
    init, step = built(6 * MODEL, with_own_collective)
    state = init(heavy())
    with pytest.raises(ValueError, match="is padded"):
        step(state, normal(0, 1023, 128))
    assert is_sharded(step(state, normal(0, 1024, 128))[0].opt_state)


@pytest.mark.slow
def test_checkpoints_move_between_choices_and_a_restart_chooses_alike(tmp_path):
    batches, optimizer = [normal(i, 1024, 128) for i in range(4)], optax.adam(1e-3, eps=1e-3)
    chosen = []
    for memory, batch in zip((6 * MODEL, 6 * MODEL, None, 4 * MODEL), batches, strict=True):
        init, step = built(memory, accumulate=1)
        with dpjax.Checkpoints(tmp_path) as checkpoints:
            state, _ = step(checkpoints.restore(init(heavy())), batch)
            checkpoints.save(state)
        chosen.append(step.explain(state, batch).choices)
    assert chosen[0] == chosen[1] != chosen[2] != chosen[3] and chosen[3]["shard_params"]
    assert_close(state.params, train_plainly(layers, optimizer, heavy(), batches)[0])


def explained(memory, rows=4096, loss=layers, **options):
    init, step = built(memory, loss, **options)
    return step.explain(jax.eval_shape(init, heavy()), jax.ShapeDtypeStruct((rows, 128), "f4"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"accumulate": 2}, {"recompute": False}, {"shard_params": False}, {"shard_params": 2}],
    ids=str,
)
def test_the_users_options_win(options):
    assert explained(5 * MODEL, **options).choices.items() >= options.items()


def with_own_collective(params, x, ctx):
    return layers(params, x - jax.lax.pmean(x.mean(0), ctx.axis))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "options"), [(with_own_collective, {}), (layers, {"global_batch": False})]
)
def test_micro_batches_are_not_chosen_where_they_would_change_the_result(loss, options):
    assert explained(5 * MODEL).choices["accumulate"] > 1
    found = explained(5 * MODEL, loss=loss, **options)
    assert found.choices["accumulate"] == 1 and not found.fits


@pytest.mark.slow
def test_a_step_inside_the_users_jit_fits_too():
    batch = normal(2, 4096, 128)
    init, step = built(8 * MODEL)
    state, placed = init(heavy()), dpjax.shard(batch, mesh=mesh_of(4))
    outer = jax.jit(step, donate_argnums=0)
    assert outer.lower(state, placed).compile().memory_analysis().temp_size_in_bytes < 5 * MODEL
    expected, _ = train_plainly(layers, optax.adam(1e-3, eps=1e-3), heavy(), [batch])
    assert_close(outer(state, placed)[0].params, expected)


def test_a_state_that_cannot_fit_is_refused_before_it_is_made():
    def make():
        return {"layers": jnp.zeros((1024, 1 << 14, 1 << 14)), "odd": jnp.zeros(127)}

    with pytest.raises(ValueError, match=r"256\.0 GiB of parameters .* about 128 such GPUs"):
        built("60 GiB")[0](make)


@pytest.mark.slow
@pytest.mark.everywhere
def test_a_step_that_cannot_fit_is_refused_and_the_state_stays():
    def loss_fn(w, x):
        return jnp.linalg.matrix_power(x[..., None] * w, 4).mean()

    init, step = built("200kB", loss_fn)
    state = init(normal(0, 256))
    with pytest.raises(ValueError, match=r"(?s)not fit in 195\.3 KiB.*matrix_power.*No number of"):
        step(state, mine(normal(1, 4, 256)))
    assert_close(state.params, normal(0, 256))


@pytest.mark.slow
def test_the_number_of_devices_that_is_advised_does_fit():
    text = repr(explained(MODEL, rows=8))
    assert "does not fit. With shard_params=True, about 8 such GPUs" in text
    init, step = dpjax.make_train_step(layers, optax.adam(1e-3), memory=MODEL)
    assert step.explain(jax.eval_shape(init, heavy()), normal(0, 8, 128)).fits


def test_explain_answers_first():
    found = explained("1GiB", rows=1024)
    assert found.fits and found.seconds is None
    assert sum(found.memory.values()) == found.peak_bytes
    assert found.memory["parameters"] == MODEL + 4 * 127
    assert found.flops == pytest.approx(3 * 2 * 256 * MODEL / 4, rel=0.05)
    verdict, memory, buffers, work, *_ = repr(found).split("\n\n")
    assert " fits." in verdict and "activations" in memory and "FLOPs" in work
    assert len(buffers.splitlines()) == 6
    assert re.search(r"float32\[16, 256, 128\] +2\.0 MiB .*fitting\.py:\d+ \(x = jax", buffers)


def test_shapes_of_a_state_carry_its_shardings():
    init, _ = built(None, shard_params=True)
    real = jax.tree.leaves(init(heavy()))
    for shapes in (jax.eval_shape(init, heavy()), jax.eval_shape(lambda: init(heavy))):
        for shape, x in zip(jax.tree.leaves(shapes), real, strict=True):
            assert shape.sharding.is_equivalent_to(x.sharding, x.ndim)


@pytest.mark.parametrize(
    ("given", "size"),
    [("40GiB", 40 << 30), (" 1.5 gb", 1.5e9), ("80G", 80e9), ("512Mi", 1 << 29), ("4096", 4096)]
    + [(x, x) for x in (4e10, np.int64(4096), math.inf)],
)
def test_sizes_as_people_write_them(given, size):
    assert check_bytes("memory", given) == size


@pytest.mark.parametrize(
    "options",
    [{"memory": x} for x in (40, 0.9, -1, True, "lots", "40 GiBs", math.nan, [1 << 30])]
    + [{"recompute": "layers"}, {"tile_bytes": True}],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}=.* is not valid"):
        dpjax.make_train_step(layers, optax.sgd(1.0), **options)


class MadeUpPlans:
    """Plans, numbered from 1, whose estimates are off by one `bias` and a few percent each."""

    def __init__(self, needs, bias, errors):
        self.needs, self.bias, self.errors = needs, bias, errors
        self.peak = functools.cache(lambda plan: 10 + needs[plan - 1])

    def stored(self, plan):
        return 10

    def temporary(self, plan):
        return self.needs[plan - 1] * self.bias * self.errors[plan - 1]

    def rivals(self, plan):
        return []


@settings(max_examples=300)
@given(
    st.floats(0.6, 3), st.lists(st.floats(0.97, 1.03), min_size=12, max_size=12), st.floats(0, 1)
)
def test_the_search_takes_four_compiles_and_ends_at_or_beside_the_best(bias, errors, share):
    needs, limit = [1000 * 0.7**i for i in range(12)], 20 + 1100 * share**3
    plans = MadeUpPlans(needs, bias, errors)
    found = fastest_that_fits(plans, [list(range(1, 13))], limit)
    best = next((i + 1 for i, size in enumerate(needs) if 10 + size <= limit), 12)
    assert plans.peak.cache_info().misses <= 4
    assert found == best or (found == best + 1 and 10 + needs[best - 1] > 0.95 * limit)
