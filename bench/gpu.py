"""Builds, tests, checks and times the kernels on a GPU, with no network: `python -m bench.gpu`.

Each stage is a process with a timeout, and the results file is written again after each one.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from bench.report import format_table

ROOT = Path(__file__).parents[1]
_LOG_LINES = 60
SUITES = ["gpu_ops", "jobs", "graph_sampler", "field", "pairwise", "attention", "discrete"]
SANITIZED_TESTS = [
    "tests/backends/test_properties.py",
    "tests/backends/triton/test_launcher.py",
    "tests/ops/test_pairwise.py",
    "tests/attention/test_values.py",
    "tests/discrete/test_loss.py",
    "tests/discrete/test_steps.py",
]


class Stage(NamedTuple):
    name: str
    time_weight: int  # Its relative part of the time. What a stage leaves unused goes to the next.
    command: list[str]
    prints_tables: bool = False


class StageResult(NamedTuple):
    stage: Stage
    status: str
    seconds: float
    log: str


def list_stages(device: str, output_directory: Path) -> list[Stage]:
    python = sys.executable
    pytest = [python, "-m", "pytest", "-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
    parallel = ["--numprocesses=auto", "--maxprocesses=12"]
    gpu_tests = ["-k", "(triton or gpu) and not machine_code and not host_cost"]
    # torch's caching allocator would hide an access just past a tensor.
    memcheck = ["compute-sanitizer", "--error-exitcode", "1", "--target-processes", "all"]
    memcheck += ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
    bench = [python, "-m", "bench", f"--device={device}", *SUITES]
    timing = ["--runs=1", "--seconds=0.1", "--kernels", f"--output={output_directory}"]
    return [
        Stage("build", 60, [python, "setup.py", "-q", "build_ext", "--inplace"]),
        Stage("check", 40, [python, "-m", "fmkernels", "check", f"--device={device}"]),
        Stage("tests", 200, [*pytest, *parallel, *gpu_tests]),
        Stage("compute-sanitizer", 100, [*memcheck, *pytest, *parallel, "-k", "triton", *SANITIZED_TESTS]),
        Stage("compilation", 100, [*bench, "--check-only", "--processes=8"]),
        Stage("benchmarks", 300, [*bench, *timing], prints_tables=True),
        Stage("block sizes", 100, [python, "-m", "bench.sweep"], prints_tables=True),
    ]


def run_stage(stage: Stage, timeout: float) -> StageResult:
    if not shutil.which(stage.command[0]):
        return StageResult(stage, "skipped", 0, f"{stage.command[0]} is not installed.")
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            stage.command, cwd=ROOT, stdout=output, stderr=errors, start_new_session=True
        )
        try:
            status = "failed" if process.wait(timeout) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0), errors.seek(0)
        text = output.read()
        if status != "passed" or not stage.prints_tables:
            text = "\n".join(["```", *(errors.read() + text).splitlines()[-_LOG_LINES:], "```"])
    return StageResult(stage, status, time.monotonic() - start, text)


def format_summary(results: list[StageResult]) -> str:
    rows = [[result.stage.name, result.status, f"{result.seconds:.0f}"] for result in results]
    return format_table(["Stage", "Result", "Seconds"], rows)


def run_stages(stages: list[Stage], seconds: float, output_file: Path) -> list[StageResult]:
    start, total_weight, deadline, results = (
        time.monotonic(),
        sum(stage.time_weight for stage in stages),
        0,
        [],
    )
    for stage in stages:
        print(f"{stage.name} ...", file=sys.stderr)
        deadline += seconds * stage.time_weight / total_weight
        results.append(run_stage(stage, start + deadline - time.monotonic()))
        sections = [f"## {result.stage.name}\n\n{result.log.strip()}" for result in results]
        output_file.write_text("\n\n".join([format_summary(results), *sections]) + "\n")
    return results


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default="gpu-results.md", help="default: %(default)s")
    parser.add_argument("--device", default="cuda", help="cpu is a dry run (default: %(default)s)")
    parser.add_argument("--minutes", type=float, default=20, help="for all stages (default: %(default)s)")
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --device cpu is a dry run without one")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    results = run_stages(list_stages(args.device, args.output.parent), 60 * args.minutes, args.output)
    print(f"{format_summary(results)}\nsaved {args.output}")
    return any(result.status not in ("passed", "skipped") for result in results)


if __name__ == "__main__":
    sys.exit(main())
