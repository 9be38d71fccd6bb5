"""An embedding table's gradient as the rows that were looked up."""

import dataclasses

import jax

from dpjax._collectives.sparse_rows import sparse_all_reduce
from dpjax._core.topology import Link
from dpjax._reducers.types import Communicator, Grads, Reducer, Stage, States


@dataclasses.dataclass(frozen=True)
class SparseAllReduce(Reducer):
    """The reducer of a table's gradient, which it takes and returns as `SparseRows`."""

    stage = Stage.SUMS
    adds = False

    def reduce(self, grads: Grads, states: States, comm: Communicator) -> tuple[Grads, States]:
        axis = comm.topology.replica_axis
        with jax.named_scope("dpjax_sparse"):
            return {path: sparse_all_reduce(rows, axis) for path, rows in grads.items()}, states

    def algorithm(self, link: Link) -> str:
        return "all-gather of rows"
