import jax.numpy as jnp
import numpy as np
import pytest

from dpjax._step.accumulate import accumulate


def one(state, rows):
    return {"sum": state * rows.sum()}, rows + state, 2 * state


def after_loop(sums, state, rows):
    added, stacked, state = one(state, rows)
    return {"sum": added["sum"] + (sums["sum"] if sums else 0)}, stacked, state


@pytest.mark.parametrize(
    ("rounds", "last"), [(3, after_loop), (3, None), (1, after_loop), (1, None)]
)
def test_sums_add_rows_concatenate_and_the_state_goes_round(rounds, last):
    x, states = np.arange(2.0 * rounds).reshape(rounds, 2), 2.0 ** np.arange(rounds)[:, None]
    sums, rows, state = accumulate(one, jnp.ones(()), jnp.asarray(x), last)
    assert sums["sum"] == (states * x).sum() and state == 2**rounds
    assert rows.tolist() == (x + states).ravel().tolist()
