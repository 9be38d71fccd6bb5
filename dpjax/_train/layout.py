"""Where the leaves of a state lie: on every device, or in pieces."""

import functools
from typing import Any

import jax
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from dpjax._collectives.low_rank import Memory, PowerSGD
from dpjax._collectives.pieces import Piece, cuttable, even_axis, is_piece
from dpjax._train.options import Options
from dpjax._train.sending import is_shared_out
from dpjax._train.state import TrainState
from dpjax._trees import PyTree
from dpjax._world.join import AXIS
from dpjax._world.mesh import shardings_of, using

_OTHER_STEP = (
    "Start from the init that came with this step. To carry a run over, save it with "
    "dpjax.Checkpoints and restore it into that state."
)


def is_split(options: Options) -> bool:
    """Whether any part of the state differs between devices."""
    return options.shard_optimizer or isinstance(options.compression, PowerSGD)


def to_stored(opt_state: PyTree, devices: int) -> PyTree:
    """A sharded optimizer's state. A leaf keeps its shape unless no axis divides evenly."""

    def one(x: Any) -> Any:
        if is_shared_out(x, devices) and even_axis(x.shape, devices) is None:
            return Piece(cuttable(x, devices)[0], x.shape)
        return x

    return jax.tree.map(one, opt_state)


def state_specs(
    optimizer: optax.GradientTransformation, options: Options, state: TrainState
) -> TrainState:
    """A prefix of `state` that says how each leaf is split."""
    devices, opt_state, memory = options.link.devices, P(), state.compression

    def spec(x: Any) -> P:
        return P(*[None] * (even_axis(x.shape, devices) or 0), AXIS)

    if options.shard_optimizer:
        like = jax.eval_shape(lambda p: to_stored(optimizer.init(p), devices), state.params)
        if [x.shape for x in jax.tree.leaves(like)] != [
            jax.numpy.shape(x) for x in jax.tree.leaves(state.opt_state)
        ]:
            raise ValueError(f"opt_state is not this sharded optimizer's. {_OTHER_STEP}")
        opt_state = jax.tree.map(
            lambda x, whole: spec(whole) if is_shared_out(whole, devices) else P(),
            state.opt_state,
            jax.tree.structure(state.opt_state).unflatten(jax.tree.leaves(like)),
        )
    check_fit(options, state, devices)
    errors: Any = memory and Memory(P(AXIS), P())  # type: ignore[arg-type]
    return TrainState(P(), opt_state, P(), P(), P(), errors)  # type: ignore[arg-type]


def check_fit(options: Options, state: TrainState, rows: int) -> None:
    """Refuses a state made for other options. `rows` is how many devices' errors it holds."""
    if not options.shard_optimizer and any(map(is_piece, jax.tree.leaves(state, is_piece))):
        raise ValueError(f"opt_state is sharded, and this step's is not. {_OTHER_STEP}")
    memory = state.compression
    rank = options.compression.rank if isinstance(options.compression, PowerSGD) else None
    found = {(len(e), memory.bases[k].shape[1]) for k, e in memory.errors.items()} if memory else {}
    if (memory is None) != (rank is None) or any(pair != (rows, rank) for pair in found):
        raise ValueError(f"the state is not for compression={options.compression}. {_OTHER_STEP}")


def padded_like(like: PyTree, tree: PyTree, mesh: Mesh) -> PyTree:
    """The inverse of `unpadded`."""
    old, structure = jax.tree.flatten(like, is_piece)
    leaves = jax.tree.leaves(tree)
    whole = {i: leaves[i] for i, x in enumerate(old) if is_piece(x)}
    if not whole:
        return tree
    with using(mesh):
        pad = functools.partial(to_stored, devices=mesh.size)
        padded = jax.jit(pad, out_shardings=shardings_of(mesh, P(AXIS)))(whole)
    return structure.unflatten(padded.get(i, x) for i, x in enumerate(leaves))
