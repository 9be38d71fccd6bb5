"""Code that depends on the number of rows takes the course that it takes on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpjax
from tests.failing import raises_when_run
from tests.loss import catalogue
from tests.loss.one_device import FALLBACK, WIDTH, assert_exact, lowered, rows_of, weights
from tests.loss.test_backward_rules import identity_with
from tests.oracle import Compilations, assert_close, mesh_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning", f"ignore:this function {FALLBACK}")
everywhere = pytest.mark.everywhere
SGD = optax.sgd(0.1)


def values(w, x):
    return jnp.tanh(x @ w).sum(1)


def normalised_unless_alone(w, x, _):
    a = x[:, 0]
    if len(a) > 1:
        a = (a - a.mean()) / a.std()
    return (a * values(w, x)).mean()


BRANCHES = {
    "normalised unless alone": normalised_unless_alone,
    "at least four": lambda w, x, _: values(w, x).sum() / max(len(x), 4),
    "parity": lambda w, x, _: (jnp.sin if len(x) % 2 else jnp.cos)(values(w, x)).mean(),
    "a factor at one count": lambda w, x, _: values(w, x).mean() * (3.0 if len(x) == 13 else 1.0),
    "a factor for one row": lambda w, x, _: (values(w, x) * (3.0 if len(x) == 1 else 2.0)).mean(),
    "a function for one row": lambda w, x, _: (jnp.cos if len(x) == 1 else jnp.sin)(values(w, x)),
    "an operand for one row": lambda w, x, _: [values(w, x), values(w.T, x)][len(x) == 1],
    "a transpose for one row": lambda w, x, _: values(w if len(x) > 1 else w.T, x),
    "a norm for one row": lambda w, x, _: jnp.linalg.norm(x @ w, 2 if len(x) > 1 else 1, 1),
    "a squeeze of one row": lambda w, x, _: ((x[:, None] * w).squeeze().sum(1) ** 2).mean(),
    "a backward rule for one row": lambda w, x, _: identity_with(
        lambda g: g * (1.0 if len(g) > 1 else 0.5)
    )(values(w, x)),
    "an exponent": lambda w, x, _: values(w, x) ** (2 if len(x) > 3 else 3),
    "an axis": lambda w, x, _: jnp.cumsum(x[:, None] * w, 1 + len(x) % 2)[:, 0, 1],
    "a column": lambda w, x, _: jnp.tanh(x @ w)[:, len(x) % WIDTH],
    "a dtype": lambda w, x, _: values(w, x) * x[:, 0].astype(int if len(x) == 3 else float),
    "squeeze": lambda w, x, _: jnp.tanh(x @ w).squeeze().max(0).mean(),
}


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_the_count_is_never_missed(name):
    """The first batch has the most rows, so the others are padded to its shape."""
    assert_exact(BRANCHES[name], (16, 13, 3, 1))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in BRANCHES if "one row" in name])
def test_nor_where_each_device_has_a_single_row(name):
    assert_exact(BRANCHES[name], (3, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 2, "shard_optimizer": True},
        {"compression": dpjax.PowerSGD(WIDTH)},
        {"shard_params": True, "bucket_bytes": 16},
    ],
    ids=str,
)
def test_a_last_batch_of_one_row_does_not_end_a_run(options):
    def loss_fn(w, x):
        return normalised_unless_alone(w, x, None)

    init, step = dpjax.make_train_step(loss_fn, SGD, mesh=mesh_of(4), **options)
    state, w, x = init(weights()), weights(), rows_of(17)
    for batch, own in zip(dpjax.batches(x, 16, mesh=mesh_of(4)), (x[:16], x[16:]), strict=True):
        state, _ = step(state, batch)
        w = w - 0.1 * jax.grad(loss_fn)(w, own)
    assert_close(state.params, w)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["token_mean", "flax_batch_norm", "classification"])
def test_a_count_that_changes_nothing_is_traced_and_not_compiled(name):
    seen = set()

    def loss_fn(params, batch):
        seen.add(len(batch["x"]))
        return catalogue.EVERY[name](params, batch)

    init, step = dpjax.make_train_step(loss_fn, SGD, mesh=mesh_of(3))
    state, _ = step(init(catalogue.make_params()), catalogue.make_batch(16))
    with Compilations() as compilations:
        for count in (13, 2, 1):
            state, _ = step(state, catalogue.make_batch(count))
    assert compilations.count == 0 and seen >= {16, 13, 2, 1}


@pytest.mark.slow
def test_one_row_on_each_device_is_not_padded_to_two():
    batch = catalogue.make_batch(3)
    for name in ("token_mean", "attention_with_z_loss", "classification", "ppo"):
        init, step = dpjax.make_train_step(catalogue.EVERY[name], SGD, mesh=mesh_of(3))
        text = step.lower(jax.eval_shape(init, catalogue.make_params()), batch).as_text()
        assert "tensor<2x3x" not in text and "tensor<2x5xf32>" not in text, name


def test_squeezed_results_where_each_device_has_a_single_row():
    def squeezed(w, x):
        return (x @ w[:, :1]).squeeze()

    x = rows_of(6)
    data, expected = dpjax.batches(x, 3, mesh=mesh_of(3)), squeezed(weights(), x)
    state = dpjax.make_train_step(squeezed, SGD, mesh=mesh_of(3))[0](weights())
    assert_close(dpjax.predict(squeezed, state, data), expected)
    assert_close(dpjax.evaluate(squeezed, state, data), {"loss": expected.mean()})


@pytest.mark.slow
def test_a_count_that_the_host_was_not_told_is_read_from_the_mask():
    def loss_fn(w, x):
        return BRANCHES["a factor at one count"](w, x, None)

    fn, x = dpjax.value_and_grad(loss_fn, mesh=mesh_of(3)), rows_of(18)
    for count in (18, 13):
        batch = dpjax.Batch(
            *jax.device_put(
                (x, np.arange(18) < count), jax.NamedSharding(mesh_of(3), jax.P("data"))
            )
        )
        assert_close(fn(weights(), batch)[1], jax.grad(loss_fn)(weights(), x[:count]))


@pytest.mark.slow
def test_inside_jit_a_branch_that_the_trace_cannot_know_is_refused():
    def loss_fn(w, x):
        return BRANCHES["a factor at one count"](w, x, None)

    fn, x = jax.jit(dpjax.value_and_grad(loss_fn)), rows_of(16)
    for count in (16, 11):
        grad = fn(weights(), dpjax.shard(x[:count], size=16))[1]
        assert_close(grad, jax.grad(loss_fn)(weights(), x[:count]))
    with raises_when_run("something else on this batch's 13 real rows"):
        jax.block_until_ready(fn(weights(), dpjax.shard(x[:13], size=16)))


def test_inside_jit_a_per_row_metric_of_a_padded_batch_is_refused():
    fn = jax.jit(dpjax.value_and_grad(lambda w, x: (w * x, {"x": dpjax.PerRow(x)})))
    assert fn(1.0, dpjax.shard(np.arange(16.0)))[0].metrics["x"].tolist() == [*range(16)]
    assert fn(1.0, np.arange(13.0))[0].metrics["x"].tolist() == [*range(13)]
    with raises_when_run("returns a PerRow metric"):
        jax.block_until_ready(fn(1.0, dpjax.shard(np.arange(13.0))))


def mean_as_keras_takes_it(w, x, _):
    losses = jnp.tanh(x @ w)
    return losses.sum() / jnp.prod(jnp.array(losses.shape))


@pytest.mark.slow
def test_a_shape_as_an_array_is_a_count():
    assert_exact(mean_as_keras_takes_it, (16, 13), accumulate=2)
    assert lowered(mean_as_keras_takes_it).count("stablehlo.all_reduce") == 1
    assert_exact(lambda w, x, _: mean_as_keras_takes_it(w, x * jnp.roll(x, 1, 0), None))


@pytest.mark.slow
@pytest.mark.parametrize(
    "of_count", [lambda n: np.log(1 + n), lambda n: float(n // 2), lambda n: n + n % 2]
)
def test_a_formula_for_the_count_that_looks_simpler_than_it_is(of_count):
    """At 2 and 8 rows, these look like multiples of √n or of n."""
    assert_exact(lambda w, x, _: values(w, x).sum() / of_count(len(x)), (8, 7), 4, accumulate=1)
    assert_exact(lambda w, x, _: values(w, x).sum() / of_count(len(x)), accumulate=2)


def distances(w, x, _):
    h = x @ w
    return jnp.sqrt(((h[:, None] - h) ** 2).sum(-1) + jnp.eye(len(h))).mean()


def softmax_in_segments(w, x, _):
    ids = ((x > 0) + 2 * jnp.arange(len(x))[:, None]).ravel()
    e = jnp.exp(x @ w).ravel()
    return (x.ravel() * e / jax.ops.segment_sum(e, ids, 2 * len(x))[ids]).mean()


def weighed_against_its_place(w, x, _):
    """The first feature of the real rows rises with their place, as their places do."""
    return jnp.sqrt(
        (values(w, x) ** 2 + 1)
        * (jnp.arange(len(x)) < len(x) - 1 + (x[:, 0] == rows_of(13)[-1, 0]))
    )


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("loss", [distances, softmax_in_segments, weighed_against_its_place])
@pytest.mark.parametrize("devices", [3, 8])
def test_padding_makes_no_nan_where_positions_matter(loss, devices):
    assert_exact(loss, devices=devices)
