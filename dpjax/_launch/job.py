"""A process's place in its job, from environment variables alone."""

import dataclasses
import json
import os
import re
import zlib
from collections.abc import Mapping

from dpjax._launch.network import join_address, split_address

DEFAULT_TIMEOUT = 1800.0
COLUMNS = "DPJAX_COLUMNS"
"""The width that a worker may draw in, since its stderr is a pipe. 0 if there is no terminal."""
_JOB = "DPJAX_JOB"
_OWNER = "DPJAX_JOB_OWNER"


@dataclasses.dataclass(frozen=True)
class Job:
    rank: int
    size: int
    coordinator: str
    identity: str
    """The same in all processes of this job, and different in any other job."""
    timeout: float
    notes: str | None = None
    """The folder in which `dpjax run` expects notes from its workers."""

    def environment(self) -> dict[str, str]:
        return {_JOB: json.dumps(dataclasses.asdict(self)), _OWNER: ""}


def claim_job() -> Job | None:
    """The job that this process was started for, or None when it runs alone."""
    # A worker's children, such as a loader's, inherit its variables but are not ranks.
    if os.environ.get(_OWNER, "") not in ("", str(os.getpid())):
        return None
    if job := find_job(os.environ):
        os.environ[_OWNER] = str(os.getpid())
    return job


def seconds(text: str) -> float:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text.strip()) or not 1 <= float(text) <= 1e6:
        raise ValueError(f"the timeout {text!r} is not a number of seconds from 1 to 1000000")
    return float(text)


def default_timeout(env: Mapping[str, str]) -> float:
    return seconds(env["DPJAX_TIMEOUT"]) if env.get("DPJAX_TIMEOUT") else DEFAULT_TIMEOUT


def startup_timeout(timeout: float) -> float:
    """How long to wait for others to start. Importing JAX alone can outlast a short timeout."""
    return max(timeout, 10)


def find_job(env: Mapping[str, str]) -> Job | None:
    """The innermost launcher wins: torchrun and mpirun may themselves run under Slurm."""
    if _JOB in env:
        return Job(**json.loads(env[_JOB]))
    found = _torchrun(env) or _open_mpi(env) or _slurm(env)
    if not found or found[1] == 1:
        return None
    rank, size, host, identity = found
    # Every rank derives the same port from the job's identity, below the kernel's ephemeral range.
    port = 20000 + zlib.crc32(identity.encode()) % 12000
    coordinator = env.get("DPJAX_COORDINATOR") or join_address(host, port)
    if coordinator.startswith(":"):
        raise RuntimeError(
            "the launcher's variables do not say which host runs rank 0. "
            "Set DPJAX_COORDINATOR=HOST:PORT for every process."
        )
    split_address(coordinator)  # Raises if it is malformed.
    identity += env.get("DPJAX_JOB_ID", "")
    return Job(rank, size, coordinator, identity, default_timeout(env))


_Found = tuple[int, int, str, str] | None
"""Rank, size, rank 0's host, identity."""


def _torchrun(env: Mapping[str, str]) -> _Found:
    if "TORCHELASTIC_RUN_ID" not in env:
        return None
    host = "127.0.0.1" if env["LOCAL_WORLD_SIZE"] == env["WORLD_SIZE"] else env["MASTER_ADDR"]
    # MASTER_PORT itself belongs to torchrun's store.
    identity = f"torchrun {env['TORCHELASTIC_RUN_ID']} {env['MASTER_PORT']}"
    return int(env["RANK"]), int(env["WORLD_SIZE"]), host, identity


def _open_mpi(env: Mapping[str, str]) -> _Found:
    if "OMPI_COMM_WORLD_RANK" not in env:
        return None
    rank, size, local = (int(env[f"OMPI_COMM_WORLD_{n}"]) for n in ("RANK", "SIZE", "LOCAL_SIZE"))
    # Rank 0 runs on mpirun's host, which Open MPI 4 names in the URI, and 5 in the namespace.
    uri, namespace = env.get("OMPI_MCA_orte_hnp_uri", ""), env.get("PMIX_NAMESPACE", "")
    named = re.search(r"tcp://([\d.]+)", uri) or re.fullmatch(r"\w+-(.+)-\d+@\d+", namespace)
    host = "127.0.0.1" if local == size else named[1] if named else ""
    return rank, size, host, f"mpirun {namespace} {uri}"


def _slurm(env: Mapping[str, str]) -> _Found:
    # A batch script has no step, and the shell of `srun --pty` or `salloc` has no peers.
    interactive = "SLURM_PTY_PORT" in env or int(env.get("SLURM_STEP_ID", "0")) >= 0xFFFFFFF0
    if "SLURM_STEP_NUM_TASKS" not in env or interactive:
        return None
    # The first of "gpu[07-09,12]-ib,login" is gpu07-ib.
    first = re.sub(r"\[(\d+)[^]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
    host = "127.0.0.1" if env.get("SLURM_STEP_NUM_NODES") == "1" else first
    step = [env.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")]
    return int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), host, f"slurm {step}"
