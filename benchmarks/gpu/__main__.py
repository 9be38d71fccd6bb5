"""On a host with GPUs: runs their tests and times a step, in under ten minutes, for one report."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time

from benchmarks.harness import driver

TEST_SECONDS, STEP_SECONDS = 270, 300


def run(arguments: list[str], limit: float) -> tuple[str, bool]:
    """A section of the report, and whether the Python command succeeded within `limit` seconds."""
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        options = {"stdout": log, "stderr": log, "cwd": driver.ROOT, "start_new_session": True}
        child = subprocess.Popen([sys.executable, "-u", *arguments], **options)
        try:
            status = child.wait(limit)
            outcome = f"Failed with status {status}" if status else "Succeeded"
        except subprocess.TimeoutExpired:
            status, outcome = 1, "Stopped at its time limit"
        finally:
            with contextlib.suppress(ProcessLookupError):  # Its workers would keep the GPUs.
                os.killpg(child.pid, signal.SIGKILL)
        log.seek(0)
        output = "".join(f"    {line}" for line in log)
    return f"{outcome} after {time.monotonic() - start:.0f} s.\n\n{output}", not status


def main() -> None:
    parser = driver.arguments(__doc__)
    parser.add_argument("--rehearse", action="store_true", help="without a GPU, on two CPU cores")
    args = parser.parse_args()
    if not (driver.GPUS or args.rehearse):
        parser.error("found no GPU. Install '.[cuda]' on a host with one, or pass --rehearse.")
    options = ["--out", str(args.out.resolve()), "--torch", args.torch]
    if args.quick:
        options.append("--quick")
    parts = {
        "Steps": (["-m", "benchmarks.gpu.measured", *options], STEP_SECONDS),
        "Tests": (["-m", "pytest", "-v", "tests/gpu/test_gpu.py"], TEST_SECONDS),
    }
    sections = [f"# dpjax on {driver.GPUS} GPUs" if driver.GPUS else "# A rehearsal, with no GPU"]
    path, failed = args.out / "gpu-report.md", []
    args.out.mkdir(parents=True, exist_ok=True)
    for title, (arguments, limit) in parts.items():
        print(f"{title}, for up to {limit} s", flush=True)
        text, succeeded = run(arguments, limit)
        sections.append(f"## {title}\n\n{text}")
        failed += [] if succeeded else [title]
        path.write_text("\n\n".join(sections))
    print(f"Wrote {path}.")
    if failed:
        raise SystemExit(f"these parts did not succeed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
