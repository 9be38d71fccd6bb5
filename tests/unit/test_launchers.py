"""Whatever says that there are several tasks makes one job, or is refused."""

import socket

import pytest

from dpjax._launch.job import find_job
from tests.jobs import ROOT, run

HOST = socket.gethostname()
SLURM = "SLURM_JOB_ID=7 SLURM_PROCID=3 SLURM_NTASKS=8"
STEP = f"{SLURM} SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NODELIST=gpu[07-09,12]-ib,login"
MPI = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2"
TORCH = "TORCHELASTIC_RUN_ID=x RANK=2 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2"
MASTER = "MASTER_ADDR=first MASTER_PORT=29500"
JOBS = {
    STEP: (3, 8, "gpu07-ib:"),
    f"{STEP} {MPI} OMPI_MCA_orte_hnp_uri=9.0;tcp://192.0.2.5,192.0.2.6:1": (1, 4, "192.0.2.5:"),
    f"{MPI} PMIX_NAMESPACE=prterun-node-a-123@1": (1, 4, "node-a:"),
    f"{MPI} OMPI_COMM_WORLD_RANK=0 OMPI_MCA_orte_hnp_uri=9.0;tcp://127.0.0.2:1": (0, 4, "127"),
    f"{MPI} OMPI_COMM_WORLD_RANK=0 PMIX_NAMESPACE=prterun-{HOST}-123@1": (0, 4, HOST),
    f"{MPI} OMPI_COMM_WORLD_RANK=0 PMIX_NAMESPACE=p-login-1@1 DPJAX_COORDINATOR=a:1": (0, 4, "a:1"),
    f"{STEP} {TORCH} {MASTER}": (2, 4, "first:"),
    f"{STEP} RANK=0 WORLD_SIZE=8 {MASTER}": (3, 8, "gpu07-ib:"),  # Exported by the batch script.
    f"RANK=2 WORLD_SIZE=4 {MASTER}": (2, 4, "first:29500"),
    f"RANK=1 WORLD_SIZE=16 PET_NODE_RANK=1 PET_NNODES=2 {MASTER}": (1, 2, "first:29500"),
    f"RANK=0 WORLD_SIZE=2 PET_NODE_RANK=0 PET_NNODES=1 {MASTER}": (0, 2, "first:29500"),
    f"RANK=0 LOCAL_RANK=0 WORLD_SIZE=16 PET_NODE_RANK=0 PET_NNODES=2 {MASTER}": (0, 16, "first:"),
    f"NODE_RANK=1 NNODES=2 RANK=0 WORLD_SIZE=1 {MASTER}": (1, 2, "first:29500"),
    f"TORCHELASTIC_RUN_ID=x RANK=1 WORLD_SIZE=2 {MASTER}": (1, 2, "first:"),
    "JAX_PROCESS_ID=1 JAX_NUM_PROCESSES=2 JAX_COORDINATOR_ADDRESS=a:12": (1, 2, "a:12"),
    "JAX_PROCESS_ID=1 JAX_NUM_PROCESSES=2 JAX_COORDINATOR_ADDRESS=a JAX_COORDINATOR_PORT=5": (
        1,
        2,
        "a:5",
    ),
    "JOB_COMPLETION_INDEX=3 WORLD_SIZE=4 DPJAX_COORDINATOR=t-0.t:1": (3, 4, "t-0.t:1"),
    "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2": (1, 2, "127.0.0.1:"),
    f"{STEP} PMI_RANK=13 PMI_SIZE=64 MPI_LOCALNRANKS=8": (13, 64, "gpu07-ib:"),
}
ALONE = [
    *("", "RANK=16", "MASTER_ADDR=first", "WORLD_SIZE= RANK=", f"RANK=0 WORLD_SIZE=1 {MASTER}"),
    *(SLURM, f"{STEP} SLURM_PTY_PORT=1", f"{STEP} SLURM_STEP_ID=4294967290"),
    *("JOB_COMPLETION_INDEX=5 WORLD_SIZE=1", "PMI_RANK=0 PMI_SIZE=1", 'SM_HOSTS=["a"]'),
    "SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 PMIX_RANK=0",
    f"RANK=0 WORLD_SIZE=8 PET_NODE_RANK=0 PET_NNODES=1 PET_NPROC_PER_NODE=8 {MASTER}",
]
REFUSED = {
    f"{MPI} OMPI_COMM_WORLD_RANK=0 OMPI_MCA_orte_hnp_uri=9.0;tcp://192.0.2.5:1": "mpirun runs on",
    "RANK=1 WORLD_SIZE=2": "which host runs rank 0",
    "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALNRANKS=2": "which host runs rank 0",
    f"RANK=2 WORLD_SIZE=2 {MASTER}": "rank 2 of 2",
    f"RANK=one WORLD_SIZE=2 {MASTER}": "RANK is 'one'",
    f"RANK=0 WORLD_SIZE=1000000000 {MASTER}": "WORLD_SIZE is '1000000000'",
    f"RANK=1 {MASTER}": "RANK=1 says",
    **{
        sign: "one of several"
        for sign in (
            *("WORLD_SIZE=2", "PMI_RANK=0", "PMIX_RANK=1", "JOB_COMPLETION_INDEX=0"),
            *("JAX_COORDINATOR_ADDRESS=a:1", "AWS_BATCH_JOB_NUM_NODES=2", 'SM_HOSTS=["a","b"]'),
            *("RANK=1 LOCAL_WORLD_SIZE=2", "SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 HOROVOD_SIZE=4"),
            "SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 JAX_PROCESS_ID=1",
            'TF_CONFIG={"cluster":{"chief":["a"],"worker":["b"]}}',
        )
    },
}


def parsed(text):
    return dict(word.split("=", 1) for word in text.split())


def test_these_make_a_job():
    for variables, (rank, size, address) in JOBS.items():
        job = find_job(parsed(variables))
        assert (job.rank, job.size) == (rank, size), variables
        assert job.coordinator.startswith(address), variables


def test_these_run_alone():
    assert [variables for variables in ALONE if find_job(parsed(variables))] == []


def test_these_are_refused():
    for variables, message in REFUSED.items():
        with pytest.raises(RuntimeError, match=message):
            find_job(parsed(variables))


def test_dpjax_run_refuses_them_too_unless_told_to_run_alone():
    status, output = run("-m", "this", WORLD_SIZE="2")
    assert status == 2 and "--nodes 1" in output
    assert run("--nodes", 1, "-m", "this", WORLD_SIZE="2")[0] == 0
    status, output = run("--nodes", 2, "-m", "this", **parsed(STEP))
    assert status == 2 and "the 8 tasks" in output


def test_the_kubernetes_manifest_fits_its_schema_and_makes_one_job():
    import kubernetes_validate
    import yaml

    secret, policy, service, job = yaml.safe_load_all(
        (ROOT / "examples/train.k8s.yaml").read_text()
    )
    for resource in (secret, policy, service, job):
        kubernetes_validate.validate(resource, "1.34", strict=True)
    pod = job["spec"]["template"]["spec"]
    env = {x["name"]: x.get("value") or x["valueFrom"] for x in pod["containers"][0]["env"]}
    assert env.pop("DPJAX_SECRET")["secretKeyRef"]["name"] == secret["metadata"]["name"]
    assert not {"data", "stringData"} & secret.keys()  # A published value would be no secret.
    own_pods = {"matchLabels": service["spec"]["selector"]}
    assert policy["spec"]["podSelector"] == own_pods
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": own_pods}]}]
    found = find_job(env | {"JOB_COMPLETION_INDEX": "3"})
    assert (found.rank, found.size) == (3, job["spec"]["completions"])
    assert pod["subdomain"] == service["metadata"]["name"]
    assert found.coordinator.startswith(f"{job['metadata']['name']}-0.{pod['subdomain']}:")
    pod["restartPolcy"] = pod.pop("restartPolicy")
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(job, "1.34", strict=True)
