"""Losses through solvers: diffrax, optimistix, lineax, OTT and JAX's own.

Iterations stop at tolerances far below the test's, or after a fixed number of steps, so that a
rounding error that adds an iteration does not move the result.
"""

import jax
import jax.numpy as jnp
import numpy as np

from tests.libraries.cases import (
    FEATURES,
    LENGTH,
    Cases,
    mlp,
    mlp_weights,
    series,
    table,
    weights,
)

cases = Cases()


def squared_error(predicted, batch):
    return jnp.mean((predicted - batch["y"]) ** 2)


def field(t, y, params):
    return jnp.tanh(y @ params["w"] + params["b"]) - 0.3 * y


def field_weights():
    return weights(w=(2, 2), b=2)


@cases.on(table)
def diffrax_ode_for_each_row():
    import diffrax as dx

    def loss(params, batch, key):
        def solve(y0):
            term = dx.ODETerm(field)
            return dx.diffeqsolve(term, dx.Euler(), 0, 1, 0.25, y0, params, max_steps=4).ys[0]

        return squared_error(jax.vmap(solve)(batch["x"][:, :2]), batch)

    return field_weights(), loss


@cases.on(table)
def diffrax_adaptive_steps():
    """Each row has its own end time and its own number of steps."""
    import diffrax as dx

    def loss(params, batch, key):
        def solve(y0, end):
            options = {"stepsize_controller": dx.PIDController(1e-2, 1e-2), "max_steps": 32}
            term = dx.ODETerm(field)
            return dx.diffeqsolve(term, dx.Heun(), 0, end, 0.2, y0, params, **options).ys[0]

        return squared_error(jax.vmap(solve)(batch["x"][:, :2], batch["weight"]), batch)

    return field_weights(), loss


@cases.on(table)
def diffrax_backsolve_of_the_whole_batch():
    import diffrax as dx

    def loss(params, batch, key):
        term, y0 = dx.ODETerm(field), batch["x"][:, :2]
        options = {"adjoint": dx.BacksolveAdjoint(), "max_steps": 4}
        solution = dx.diffeqsolve(term, dx.Euler(), 0, 1, 0.25, y0, params, **options)
        return squared_error(solution.ys[0], batch)

    return field_weights(), loss


@cases.on(table)
def diffrax_sde():
    import diffrax as dx

    def loss(params, batch, key):
        def solve(y0, key):
            path = dx.VirtualBrownianTree(0, 1, 0.2, (), key)
            noise = dx.ControlTerm(lambda t, y, params: params["b"], path)
            terms = dx.MultiTerm(dx.ODETerm(field), noise)
            return dx.diffeqsolve(terms, dx.Euler(), 0, 1, 0.5, y0, params, max_steps=2).ys[0]

        keys = jax.random.split(key, len(batch["x"]))
        return squared_error(jax.vmap(solve)(batch["x"][:, :2], keys), batch)

    return field_weights(), loss


@cases.on(table)
def optimistix_equilibrium_for_each_row():
    import optimistix as optx

    def layer(z, args):
        params, x = args
        return jnp.tanh(0.5 * z @ params["w"] + x @ params["u"])

    def loss(params, batch, key):
        def solve(x):
            solver = optx.FixedPointIteration(1e-6, 1e-6)
            return optx.fixed_point(layer, solver, jnp.zeros(2), (params, x)).value

        return squared_error(jax.vmap(solve)(batch["x"]), batch)

    return weights(w=(2, 2), u=(FEATURES, 2)), loss


@cases.on(table)
def optimistix_newton_for_each_row():
    import optimistix as optx

    def loss(params, batch, key):
        def solve(target):
            solver = optx.Newton(1e-5, 1e-5)
            return optx.root_find(lambda z, t: z + z**3 - t, solver, target, target).value

        return squared_error(jax.vmap(solve)(mlp(params, batch["x"])), batch)

    return mlp_weights(2), loss


@cases.on(table)
def optimistix_root_of_a_batch_mean():
    """One intercept, at which the batch's mean probability is a third."""
    import optimistix as optx

    def excess(shift, logits):
        return jax.nn.sigmoid(logits + shift).mean() - 1 / 3

    def loss(params, batch, key):
        logits = mlp(params, batch["x"])
        shift = optx.root_find(excess, optx.Newton(1e-5, 1e-5), jnp.zeros(()), logits).value
        return squared_error(jax.nn.sigmoid(logits + shift), batch)

    return mlp_weights(2), loss


def systems(params, batch):
    """A positive definite matrix and a vector for each row."""
    h = mlp(params, batch["x"])
    factor = h[:, :4].reshape(-1, 2, 2)
    return factor @ factor.mT + jnp.eye(2), h[:, 4:]


@cases.on(table)
def lineax_solve_for_each_row():
    import lineax as lx

    def solve(matrix, vector):
        return lx.linear_solve(lx.MatrixLinearOperator(matrix), vector).value

    def loss(params, batch, key):
        return squared_error(jax.vmap(solve)(*systems(params, batch)), batch)

    return mlp_weights(6), loss


@cases.on(series)
def lineax_tridiagonal_smoothing():
    import lineax as lx

    def smooth(h):
        off = -jax.nn.softplus(h[1:, 0])
        diagonal = 1 - jnp.pad(off, (0, 1)) - jnp.pad(off, (1, 0))
        operator = lx.TridiagonalLinearOperator(diagonal, off, off)
        return lx.linear_solve(operator, h[:, 1]).value[:: LENGTH - 1]

    def loss(params, batch, key):
        return squared_error(jax.vmap(smooth)(mlp(params, batch["x"])), batch)

    return mlp_weights(2, inputs=2), loss


@cases.on(table)
def lineax_least_squares_over_rows():
    """The last layer is fitted to the batch in closed form."""
    import lineax as lx

    def loss(params, batch, key):
        features, y = mlp(params, batch["x"]), batch["y"][:, 0]
        head = lx.linear_solve(lx.MatrixLinearOperator(features), y, lx.QR()).value
        return jnp.mean((features @ head - y) ** 2)

    return mlp_weights(2), loss


@cases.on(table)
def ott_sinkhorn_between_batches():
    from ott.geometry import pointcloud
    from ott.solvers import linear

    def loss(params, batch, key):
        geometry = pointcloud.PointCloud(mlp(params, batch["x"]), batch["y"], epsilon=1.0)
        return linear.solve(geometry, min_iterations=10, max_iterations=10).reg_ot_cost

    return mlp_weights(2), loss


@cases.on(series)
def ott_sinkhorn_for_each_row():
    from ott.geometry import pointcloud
    from ott.solvers import linear

    def cost(x, y):
        geometry = pointcloud.PointCloud(x, y, epsilon=1.0)
        return linear.solve(geometry, threshold=1e-5, max_iterations=20).reg_ot_cost

    def loss(params, batch, key):
        return jax.vmap(cost)(mlp(params, batch["x"]), batch["x"]).mean()

    return mlp_weights(2, inputs=2), loss


@cases.on(table)
def scipy_cg_for_each_row():
    from jax.scipy.sparse.linalg import cg

    def loss(params, batch, key):
        solve = jax.vmap(lambda matrix, vector: cg(matrix, vector, tol=1e-6, maxiter=4)[0])
        return squared_error(solve(*systems(params, batch)), batch)

    return mlp_weights(6), loss


@cases.on(table)
def scipy_gaussian_process():
    """A Cholesky factor of a kernel between all rows."""
    from jax.scipy.stats import multivariate_normal

    def loss(params, batch, key):
        h, rows = mlp(params, batch["x"]), len(batch["x"])
        kernel = jnp.exp(-((h[:, None] - h) ** 2).sum(-1)) + 0.5 * jnp.eye(rows)
        return -multivariate_normal.logpdf(batch["y"][:, 0], jnp.zeros(rows), kernel) / rows

    return mlp_weights(2), loss


@cases.on(table)
def scipy_matrix_exponential():
    """Under `vmap`, its `cond` and `switch` take each row's own branch."""
    from jax.scipy.linalg import expm

    def loss(params, batch, key):
        h = mlp(params, batch["x"])
        flow = jax.vmap(lambda h: expm(h[:4].reshape(2, 2), max_squarings=4) @ h[4:])
        return squared_error(flow(h), batch)

    return mlp_weights(6), loss


@cases.on(table)
def odeint_for_each_row():
    from jax.experimental.ode import odeint

    def loss(params, batch, key):
        def solve(y0):
            times = np.float32([0, 1])
            return odeint(lambda y, t, p: field(t, y, p), y0, times, params, rtol=1e-6, atol=1e-6)

        return squared_error(jax.vmap(solve)(batch["x"][:, :2])[:, -1], batch)

    return field_weights(), loss
