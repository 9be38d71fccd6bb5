"""Runs with the loaders of other libraries, each saved after three batches.

tests/fixtures/format2-loaders holds what commit cac15dd wrote for them. To write it again, put that
commit on PYTHONPATH, and run this file with the folder as its argument.
"""

import importlib
import itertools
import sys

import numpy as np
import optax

import dpjax


def grain():
    return importlib.import_module("grain").MapDataset.range(12).shuffle(0).batch(2)


def torchdata(workers=0):
    module = importlib.import_module("torchdata.stateful_dataloader")
    seeded = sys.modules["torch"].Generator().manual_seed(0)
    return module.StatefulDataLoader(range(12), 2, True, generator=seeded, num_workers=workers)


def datasets():
    table = importlib.import_module("datasets").Dataset.from_dict({"id": list(range(12))})
    return table.to_iterable_dataset(num_shards=3).batch(2)


LOADERS = {
    "grain": grain,
    "torchdata": torchdata,
    "torchdata-workers": lambda: torchdata(workers=1),
    "datasets": datasets,
}


def ids_of(data):
    return data["id"] if isinstance(data, dict) else data


def run(folder, name, steps=None):
    """The ids of the batches that it trains on, and how often each id has been trained on."""
    init, step = dpjax.make_train_step(lambda n, x: -n[ids_of(x)].sum(), optax.sgd(1))
    train, seen = dpjax.shard_batches(LOADERS[name](), epochs=2), []
    with dpjax.Checkpoints(folder, data=train) as checkpoints:
        state = checkpoints.restore(init(np.zeros(12)))
        for batch in itertools.islice(train, steps):
            state, _ = step(state, batch)
            seen += np.asarray(ids_of(batch.data))[np.asarray(batch.mask)].tolist()
        checkpoints.save(state)
    return seen, np.asarray(state.params).tolist()


if __name__ == "__main__":
    for name in LOADERS:
        run(f"{sys.argv[1]}/{name}", name, 3)
