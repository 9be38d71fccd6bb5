"""Running a function over every row of a dataset exactly once."""

import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from dpjax import host
from dpjax._data.batch import Batch, local_blocks
from dpjax._train.dependence import On, label, trace_dependence
from dpjax._train.loss import trace_inputs
from dpjax._train.objective import (
    Context,
    Output,
    call,
    check_rows,
    checked_output,
    is_mean,
    metric_means,
)
from dpjax._train.padding import find_blind
from dpjax._train.program import Program, Report, refuse_donated
from dpjax._train.state import TrainState, mesh_of, on_mesh
from dpjax._trees import PyTree, map_named, named_leaves
from dpjax._world.join import AXIS

# How many batches the devices may be ahead of the host, which reads only results that old.
_SUMS_AHEAD = 256
_ROWS_AHEAD = 2


def evaluate(fn: Callable[..., Any], state: PyTree, batches: Iterable[PyTree]) -> dict[str, Any]:
    """The exact mean of each of `fn`'s values over the data, on every process.

    Args:
        fn: `fn(params, batch[, ctx])`, returning a dict of per-row values, or of `(values, weight)`
            pairs as for perplexity. A loss function works too. Pass the same function object each
            time: as with `jax.jit`, a new one compiles anew.
        state: A `TrainState`, or parameters.
        batches: From `batches` or `shard_batches`.

    Returns:
        Python floats. A value whose weights sum to zero is NaN.

    Example:
        >>> data = dpjax.batches(np.array([1, 0, 0, 0, 0]), 4)
        >>> dpjax.evaluate(lambda params, x: {"accuracy": x == 1}, None, data)
        {'accuracy': 0.2}
    """
    totals = None
    for _, means in _run(_means, fn, state, batches, _SUMS_AHEAD):
        # In float64 on the host: float32 stops counting at 2**24.
        own = jax.tree.map(lambda x: _wide(list(local_blocks(x).values())).sum(), means)
        totals = own if totals is None else jax.tree.map(np.add, totals, own)
    totals = jax.tree.map(lambda *parts: sum(parts), *host.all_gather_object(totals))
    return jax.tree.map(
        lambda m: (m.total / m.weight).item() if m.weight else float("nan"), totals, is_leaf=is_mean
    )


def predict(fn: Callable[..., Any], state: PyTree, batches: Iterable[PyTree]) -> PyTree:
    """`fn`'s per-row outputs as NumPy arrays, in data order, each row once, on every process.

    The arguments are those of `evaluate`, but `fn` returns any pytree of per-row arrays. The order
    from `shard_batches` is batch by batch, and by rank within a batch.

    Example:
        >>> dpjax.predict(lambda w, x: w * x, 2.0, dpjax.batches(np.arange(5), 4))
        array([0., 2., 4., 6., 8.], dtype=float32)
    """
    own = {}
    for number, (mask, outputs) in enumerate(_run(_rows, fn, state, batches, _ROWS_AHEAD)):
        leaves, structure = jax.tree.flatten(outputs)
        blocks = [local_blocks(x) for x in leaves]
        for start, real in local_blocks(mask).items():
            own[number, start] = [block[start][real] for block in blocks]
    parts = {place: rows for part in host.all_gather_object(own) for place, rows in part.items()}
    columns = structure.unflatten(range(structure.num_leaves))

    def join(name: str, i: int) -> np.ndarray:
        rows = [parts[place][i] for place in sorted(parts)]
        if len(shapes := {x.shape[1:] for x in rows}) > 1:
            raise ValueError(f"{name} has rows of shapes {shapes}. Pad them to one shape in fn.")
        return np.concatenate(rows)

    return map_named(join, columns, "the result")


def _wide(parts: list[np.ndarray]) -> np.ndarray:
    return np.array(parts, np.result_type(parts[0], np.float64))


def _means(result: Any, mask: jax.Array) -> tuple[PyTree, dict[str, jax.Array]]:
    loss = None
    values = result.loss if isinstance(result, Output) else result
    if not isinstance(values, Mapping):
        loss = checked_output(result, len(mask))
        values = {"loss": loss.loss, **loss.metrics}
    elif isinstance(result, Output) and not (result.weight is result.metrics is None):
        raise TypeError("an Output's loss is a dict. Return the dict, with (values, weight) pairs.")
    else:
        named = named_leaves(dict(values), "the result", lambda x: isinstance(x, tuple))
        for name, x in named.items():
            if not isinstance(x, tuple) and not jnp.ndim(x):
                raise ValueError(
                    f"{name} is a scalar, of one device's rows. Return one value for each row, "
                    "and evaluate takes their mean. For a sum or a maximum, use predict."
                )
    means, scalars = metric_means(values, mask, loss, "the result")
    return jax.tree.map(lambda x: x[None], means), scalars


def _rows(result: Any, mask: jax.Array) -> tuple[PyTree, dict[str, jax.Array]]:
    def checked(name: str, x: Any) -> jax.Array:
        x = jnp.asarray(x)
        if not x.ndim:
            raise ValueError(f"{name} is a scalar. Return one value for each row, or use evaluate.")
        check_rows(name, x, len(mask))
        return x

    result = result.loss if isinstance(result, Output) else result
    return map_named(checked, result, "the result"), {}


@functools.lru_cache(maxsize=64)
def _program(finish: Callable[..., Any], fn: Callable[..., Any], mesh: Mesh) -> Program:
    def results(params: PyTree, data: PyTree, ctx: Context) -> PyTree:
        result = call(fn, params, data, ctx)
        return *finish(result, ctx.mask), [jnp.asarray(x) for x in jax.tree.leaves(result)]

    def body(given: tuple[dict[str, PyTree], jax.Array], batch: Batch) -> tuple[PyTree, Report]:
        state, number = given
        key = jax.random.key(0) if state["key"] is None else jax.random.wrap_key_data(state["key"])
        for salt in (np.uint32(2**32 - 1), number, lax.axis_index(AXIS)):  # No step has the first.
            key = jax.random.fold_in(key, salt)
        args = state["params"], batch.data, Context(key, state["model_state"], batch.mask)
        jaxpr, shapes = jax.make_jaxpr(results, return_shape=True)(*args)
        unflatten = jax.tree.structure(shapes).unflatten
        inputs = trace_inputs(*args[:2], label(state["model_state"], On.NOTHING))
        _, scalars, raw = unflatten(trace_dependence(jaxpr, inputs))
        outputs = unflatten(core.jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args)))[0]
        return outputs, Report(find_blind(scalars, raw))

    return Program(body, mesh, options={}, specs=(P(), P(AXIS)))


def _run(
    finish: Callable[..., Any],
    fn: Callable[..., Any],
    state: PyTree,
    batches: Iterable[PyTree],
    ahead: int,
) -> Iterator[tuple[jax.Array, PyTree]]:
    """Each batch's mask and results, once `ahead` later ones have been started."""
    if isinstance(batches, Mapping | Batch) or hasattr(batches, "shape"):
        raise TypeError(
            f"batches is a {type(batches).__name__}. Pass dpjax.batches(data, batch_size), "
            "dpjax.shard_batches(loader), or a list of batches."
        )
    refuse_donated(state)
    if not isinstance(state, TrainState):
        state = TrainState(state, None, None, None, None)  # type: ignore[arg-type]
    mesh = mesh_of(state)
    given = on_mesh(mesh, params=state.params, model_state=state.model_state, key=state.key)
    program = _program(finish, fn if isinstance(fn, Hashable) else functools.partial(fn), mesh)
    started: deque[tuple[jax.Array, PyTree]] = deque()
    for number, batch in enumerate(batches):
        batch = program.place(batch)
        started.append((batch.mask, program((given, np.uint32(number)), batch)))
        if len(started) > ahead:
            yield started.popleft()
    if not started:
        raise ValueError("batches is empty. A generator can be used only once: make a new one.")
    yield from started
