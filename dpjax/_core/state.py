"""The training state."""

import dataclasses
from typing import Any, NamedTuple

import jax

from dpjax._core.origin import Origin
from dpjax._core.trees import PyTree, map_named


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """Everything that a run carries from step to step. Change it with `dataclasses.replace`.

    Attributes:
        params: The model's parameters.
        opt_state: The optimizer's state.
        model_state: What the loss carries that is not trained, such as batch statistics.
        step: The number of batches used, skipped ones too.
        key: The data of the random key from which every `ctx.key` derives.
        compression: `PowerSGD`'s error feedback and factors, or None. Its layout is not public.
        position: Where in its data the state stands, as an array whose layout is not public. With
            None, the steps keep no position, and a resume is not checked against one.
        origin: Which run the state belongs to. It has no arrays, and nothing public.

    Example:
        >>> init, _ = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(0.1))
        >>> int(init(jnp.ones(())).step)
        0
    """

    params: PyTree
    opt_state: PyTree
    model_state: PyTree
    step: jax.Array
    key: jax.Array
    compression: Any = None
    position: jax.Array | None = dataclasses.field(default=None, kw_only=True, repr=False)
    origin: Origin = dataclasses.field(default=Origin(), kw_only=True, repr=False)

    def __post_init__(self) -> None:
        # `jax.eval_shape` drops shardings. The first state that it builds of a traced `init` is the
        # only place to put them back.
        if not (isinstance(self.origin, Origin) and self.origin.layout.is_traced):
            return
        if isinstance(self.step, jax.ShapeDtypeStruct):
            shardings = self.origin.layout.shardings
            vars(self).update(origin=self.origin.settled())
            shapes = map_named(lambda path, x: x.update(sharding=shardings.get(path)), self, "")
            vars(self).update(vars(shapes))
        elif isinstance(self.step, jax.Array) and not isinstance(self.step, jax.core.Tracer):
            vars(self).update(origin=self.origin.settled())


class ReducerState(NamedTuple):
    """What a reducer carries for one parameter. `TrainState.compression` is a tree of these.

    Attributes:
        error: What this device has yet to send: error feedback. Only the sum over devices may
            matter, since a checkpoint keeps only that when the number of devices changes.
        shared: Anything that is the same on all devices.
    """

    error: Any
    shared: PyTree = None


def is_reducer_state(node: Any) -> bool:
    return isinstance(node, ReducerState)
