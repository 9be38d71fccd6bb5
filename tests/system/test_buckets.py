"""Checkpoints in gs://, against an emulator, in a namespace whose only link is loopback."""

import sys

import pytest

from tests.jobs import DPJAX, finish, start, write
from tests.system.test_clusters import need

URL = "http://127.0.0.1:9000"
ENVIRONMENT = {
    "STORAGE_EMULATOR_HOST": URL,
    "TENSORSTORE_GCS_HTTP_URL": URL,
    "TENSORSTORE_GCS_BACKEND": "gcs",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    # Each library then stops looking for credentials, and asks no metadata server.
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
    "GOOGLE_APPLICATION_CREDENTIALS": "/dev/null/none",
    "FSSPEC_GCS_TOKEN": "anon",
    "FSSPEC_GS_TOKEN": "anon",
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": "127.0.0.1:9000",
    "GCE_METADATA_ROOT": "127.0.0.1:9000",
    "GCE_METADATA_IP": "127.0.0.1:9000",
    "GLOO_SOCKET_IFNAME": "lo",
}
SERVER = """
    import subprocess, sys
    from http import HTTPStatus
    from gcp_storage_emulator import server

    def refuse(request, response, storage):
        response.status = HTTPStatus.BAD_REQUEST

    # It cannot move objects. gcsfs then copies them, but first retries a 501 for a minute.
    server.HANDLERS = ((".*/moveTo/.*", {"POST": refuse}), *server.HANDLERS)
    with server.create_server("127.0.0.1", 9000, in_memory=True, default_bucket="bucket"):
        status = subprocess.call(sys.argv[1:])
    sys.exit(status)
"""
SCRIPT = """
    import dpjax, numpy as np, optax, pathlib, warnings
    from etils import epath

    run, is_main = epath.Path("gs://bucket/my/run"), dpjax.init().is_main
    params = {"w": np.zeros(4), "base": np.arange(4.0)}
    init, step = dpjax.make_train_step(
        lambda p, x: -(p["w"] * p["base"]).sum() * x, optax.sgd(1), trainable="w", shard_params=True
    )

    def train(directory, epochs, **options):
        data = dpjax.batches(np.ones(4), 2, epochs=epochs)
        with dpjax.Checkpoints(directory, keep=2, data=data, best="min") as checkpoints:
            state = checkpoints.restore(init(params), **options)
            for batch in data:
                state, _ = step(state, batch)
                checkpoints.save(state, score=state.step)
            checkpoints.save(state, score=100)
        return checkpoints.steps()

    assert train("gs://bucket/my/run", 2) == [1, 3, 4]
    if is_main:
        (run / "4/manifest/metadata").write_text("damaged")
        (run / "9/state/left by a crash").write_text("")
    assert train(pathlib.Path("gs://bucket") / "my/run", 3, skip_damaged=True) == [1, 5, 6]
    assert {x.name for x in run.iterdir()} == {"1", "4.damaged", "5", "6", "frozen"}
    assert dpjax.load_params(run, params)["w"].tolist() == [0, 6, 12, 18]
    assert dpjax.load_params(run, params, step="best")["w"].tolist() == [0, 1, 2, 3]
    print("all is well")
"""


@pytest.mark.system
@pytest.mark.drill
def test_two_processes_save_resume_and_tidy(tmp_path):
    need("ip", root=True)
    pytest.importorskip("gcp_storage_emulator")
    files = write(tmp_path, SERVER, "server.py"), write(tmp_path, SCRIPT)
    isolated = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    job = [*DPJAX, "run", "-n", 2, files[1]]
    process = start(*isolated, sys.executable, files[0], *job, cwd=tmp_path, **ENVIRONMENT)
    status, output = finish(process, timeout=90)
    assert status == 0 and output.count("all is well") == 2, output
    assert not (tmp_path / "gs:").exists()
