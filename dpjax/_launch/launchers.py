"""What other launchers and schedulers say about this process, in environment variables.

A *task* is one of the processes that a launcher starts together. Tasks that do not find each other
would each train alone and overwrite each other's checkpoints, with no error. So whatever says that
there are several either yields a `Task` or raises. Nothing here asks a network service.
"""

import json
import re
import socket
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from dpjax._launch.network import is_own, join_address, split_address

MOST_TASKS = 100_000
Environment = Mapping[str, str]

# Variables that give a task its rank, each with those that may give the number of tasks.
_RANKS = {
    "JAX_PROCESS_ID": ("JAX_NUM_PROCESSES",),
    "PET_NODE_RANK": ("PET_NNODES",),  # Kubeflow sets these for torchrun.
    "RANK": ("WORLD_SIZE",),
    "NODE_RANK": ("NNODES",),
    "JOB_COMPLETION_INDEX": ("WORLD_SIZE", "JAX_NUM_PROCESSES"),  # An indexed Kubernetes job.
}
# Above 1, each is a sign of several tasks.
_COUNTS = (
    *("WORLD_SIZE", "JAX_NUM_PROCESSES", "PET_NNODES", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"),
    *("HOROVOD_SIZE", "FLUX_JOB_SIZE", "JSM_NAMESPACE_SIZE", "PALS_LOCAL_SIZE", "LWS_GROUP_SIZE"),
    *("AWS_BATCH_JOB_NUM_NODES", "BATCH_TASK_COUNT", "CLOUD_RUN_TASK_COUNT", "SM_HOST_COUNT"),
    *("LOCAL_WORLD_SIZE", "SKYPILOT_NUM_NODES"),
)
# Each of these ranks is a sign of several tasks, unless a count says that there is one.
# RANK is not among them, since it may be LoRA's.
_UNCOUNTED = (
    *("JAX_PROCESS_ID", "JOB_COMPLETION_INDEX"),
    *("PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID"),
)
_JOB_NAMES = ("PMI_JOBID", "PMI_KVSNAME", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_ALONE = "To run this process by itself, use `dpjax run --nodes 1`."


class Task(NamedTuple):
    rank: int
    size: int
    coordinator: str
    """Rank 0's HOST:PORT."""
    identity: str


class _Found(NamedTuple):
    rank: int
    size: int
    host: str
    """Rank 0's host, or "" if the launcher does not say."""
    identity: str
    port: str = ""
    is_guess: bool = False
    """Whether `host` is the launcher's own, on which rank 0 usually runs."""


def find_task(env: Environment, coordinator: str | None = None) -> Task | None:
    """This process's `Task`, or None if it was started alone.

    `coordinator` overrides the variables.
    """
    env = _without_doubles({name: value.strip() for name, value in env.items() if value.strip()})
    # The innermost launcher wins: torchrun and mpirun may themselves run under Slurm.
    scheduled = _torchrun(env) or _open_mpi(env) or _pmi(env) or _slurm(env)
    found = scheduled if scheduled and scheduled.size > 1 else _plain(env) or scheduled
    if not found or found.size == 1:
        _refuse_signs(env, is_counted=bool(found))
        return None
    if found.rank >= found.size:
        raise RuntimeError(
            f"the environment makes this process rank {found.rank} of {found.size}. "
            "Number the ranks from 0."
        )
    # Every rank derives the same port from the job's identity, below the kernel's ephemeral range.
    port = found.port or str(20000 + zlib.crc32(found.identity.encode()) % 12000)
    named = env.get("DPJAX_COORDINATOR") or env.get("JAX_COORDINATOR_ADDRESS")
    host = found.host or env.get("MASTER_ADDR")
    if found.is_guess and found.rank == 0 and not (coordinator or named or is_own(found.host)):
        own = socket.gethostname()
        raise RuntimeError(
            f"mpirun runs on {found.host}, where the other ranks look for rank 0, but that runs on "
            f"{own}. Pass -x DPJAX_COORDINATOR={own}:29400 to mpirun, or start it on that host."
        )
    coordinator = coordinator or named or (host and join_address(host, port))
    if not coordinator:
        raise RuntimeError(
            f"this process is one of {found.size}, and the launcher's variables do not say which "
            "host runs rank 0. Set DPJAX_COORDINATOR=HOST:PORT for every process."
        )
    if named == coordinator and "DPJAX_COORDINATOR" not in env and ":" not in coordinator:
        coordinator = join_address(coordinator, env.get("JAX_COORDINATOR_PORT", port))
    split_address(coordinator)  # Raises if it is malformed.
    return Task(found.rank, found.size, coordinator, found.identity + env.get("DPJAX_JOB_ID", ""))


def _without_doubles(env: Environment) -> Environment:
    """`env` with only one of Kubeflow's count of nodes and a count of processes: that of the tasks.

    Kubeflow sets a WORLD_SIZE too, for processes that only torchrun would start.
    """
    nodes, processes = ("PET_NODE_RANK", "PET_NNODES"), ("RANK", "WORLD_SIZE")
    if not {*nodes, *processes} <= env.keys():
        return env
    is_kubeflows = env["RANK"] == env["PET_NODE_RANK"] and "LOCAL_RANK" not in env
    # With one node and no PET_NPROC_PER_NODE, a larger WORLD_SIZE is from a script in the pod.
    is_kubeflows &= env["PET_NNODES"] != "1" or "PET_NPROC_PER_NODE" in env
    return {k: x for k, x in env.items() if k not in (processes if is_kubeflows else nodes)}


def _number(env: Environment, name: str, least: int = 0) -> int:
    text = env.get(name, "")
    if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= MOST_TASKS):
        raise RuntimeError(f"{name} is {text!r}. Set it to a number from {least} to {MOST_TASKS}.")
    return int(text)


def _place(env: Environment, rank: str, size: str) -> tuple[int, int]:
    return _number(env, rank), _number(env, size, least=1)


def _torchrun(env: Environment) -> _Found | None:
    if "TORCHELASTIC_RUN_ID" not in env:
        return None
    rank, size = _place(env, "RANK", "WORLD_SIZE")
    host = "127.0.0.1" if env.get("LOCAL_WORLD_SIZE") == str(size) else ""
    # MASTER_PORT itself belongs to torchrun's store.
    identity = f"torchrun {env['TORCHELASTIC_RUN_ID']} {env.get('MASTER_PORT')}"
    return _Found(rank, size, host, identity)


def _open_mpi(env: Environment) -> _Found | None:
    if "OMPI_COMM_WORLD_RANK" not in env:
        return None
    rank, size = _place(env, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    # Only mpirun's host is named: by Open MPI 4 in the URI, and by 5 in the namespace.
    uri, namespace = env.get("OMPI_MCA_orte_hnp_uri", ""), env.get("PMIX_NAMESPACE", "")
    named = re.search(r"tcp://([\d.]+)", uri) or re.fullmatch(r"\w+-(.+)-\d+@\d+", namespace)
    is_local = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(size)
    host = "127.0.0.1" if is_local else named[1] if named else ""
    return _Found(rank, size, host, f"mpirun {namespace} {uri}", is_guess=bool(named))


def _pmi(env: Environment) -> _Found | None:
    """Reads the variables of MPICH, Intel MPI and others with the Process Management Interface."""
    if "PMI_RANK" not in env or "PMI_SIZE" not in env:
        return None
    rank, size = _place(env, "PMI_RANK", "PMI_SIZE")
    # srun may set them too. If mpiexec has started its proxies with srun, Slurm's count those.
    step = _slurm(env)
    if step and step.size == size:
        return step._replace(rank=rank)
    host = "127.0.0.1" if env.get("MPI_LOCALNRANKS") == str(size) else step.host if step else ""
    return _Found(rank, size, host, f"pmi {size} {[env.get(name) for name in _JOB_NAMES]}")


def _slurm(env: Environment) -> _Found | None:
    # A batch script has no step, and the shell of `srun --pty` or `salloc` has no peers.
    if "SLURM_STEP_NUM_TASKS" not in env:
        return None
    if "SLURM_PTY_PORT" in env or int(env.get("SLURM_STEP_ID", "0")) >= 0xFFFFFFF0:
        return _Found(0, 1, "", "")
    # The first of "gpu[07-09,12]-ib,login" is gpu07-ib.
    first = re.sub(r"\[(\d+)[^]]*\]", r"\1", env.get("SLURM_STEP_NODELIST", "")).split(",")[0]
    host = "127.0.0.1" if env.get("SLURM_STEP_NUM_NODES") == "1" else first
    step = [env.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")]
    return _Found(*_place(env, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), host, f"slurm {step}")


def _plain(env: Environment) -> _Found | None:
    """Reads the variables that Kubernetes, an operator or the user's own script has set."""
    pairs = [(r, n) for r, sizes in _RANKS.items() for n in sizes if r in env and n in env]
    if not (names := next((pair for pair in pairs if env[pair[1]] != "1"), None)):
        return _Found(0, 1, "", "") if pairs else None
    rank, size = _place(env, *names)
    host, port = (
        env.get(f"MASTER_{x}") or env.get(f"PET_MASTER_{x}", "") for x in ("ADDR", "PORT")
    )
    return _Found(rank, size, host, f"{size} tasks {port}", port)


def _refuse_signs(env: Environment, is_counted: bool) -> None:
    """Raises if a variable says that this process is one of several.

    `is_counted` is true if a launcher has said that it started one task. Another launcher may be
    inside it.
    """
    counts = {name: env[name] for name in _COUNTS if name in env}
    signs = [name for name, count in counts.items() if count not in ("0", "1")]
    if is_counted and not counts:
        signs += [name for name in _UNCOUNTED if env.get(name, "0") != "0"]
    elif not counts:
        signs += [name for name in (*_UNCOUNTED, "JAX_COORDINATOR_ADDRESS") if name in env]
        signs += ["RANK"] if "RANK" in env and "MASTER_ADDR" in env else []
    signs += [name for name in ("TF_CONFIG", "CLUSTER_SPEC", "SM_HOSTS") if _hosts(env, name) > 1]
    if signs:
        raise RuntimeError(
            f"{signs[0]}={env[signs[0]][:100]} says that this process is one of several, and "
            "nothing says how they meet. Set RANK, WORLD_SIZE and DPJAX_COORDINATOR=HOST:PORT for "
            f"every process. {_ALONE}"
        )


def _hosts(env: Environment, name: str) -> int:
    """How many hosts the JSON in variable `name` lists.

    It reads the layout of TensorFlow and Vertex AI, and that of SageMaker.
    """
    try:
        value = json.loads(env.get(name, "[]"))
        return len(value) if isinstance(value, list) else sum(map(len, value["cluster"].values()))
    except (ValueError, TypeError, KeyError, AttributeError):
        return 0
