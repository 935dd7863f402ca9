"""Builds, tests and times the kernels on a GPU, with no network: `python -m bench.gpu --minutes 9`.

After the build, the untimed stages run side by side. The timings follow, in order of importance. Beside the
Markdown summary, a .log file gets each line of output and a .jsonl file each result, as they arrive.
`python -m bench --report gpu-results.jsonl` writes the result pages from the latter.
"""

import argparse
import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench import report
from bench.harness import list_suites
from bench.records import read_records
from bench.stages import Phase, Stage, StageResult, run_phases

STAGE_NAMES = ["build", "check", "tests", "sanitizer", "digits", "warmup", "timings", "profile", "sweep"]
CORE_WEIGHTS = {"tests": 7, "sanitizer": 4, "warmup": 4}
# The most important suites come first, and any suite in neither list comes last.
RANKED_SUITES = [
    *("gpu_ops", "graph_sampler", "jobs", "attention", "discrete", "pairwise", "couplings", "diffusers"),
    *("manifolds", "mean_flow", "masked_diffusion", "structured_couplings", "field"),
]
CPU_SUITES = {"core", "corners", "dropins", "large", "losses", "sampling"}
SANITIZED_TESTS = [
    "tests/backends/triton/test_launcher.py",
    "tests/backends/test_properties.py",
    "tests/ops/test_pairwise.py",
    "tests/attention/test_values.py",
    "tests/discrete/test_loss.py",
    "tests/discrete/test_steps.py",
]
# These baselines have no compiler cache to fill, and need the most GPU memory.
EAGER_BASELINES = "^(?!.*compil)(dense|diffusers|eager|flow_matching|lap|lerp|math backend|scipy|torchcfm)"
RUN_DIGITS = """import fmkernels, runpy
with fmkernels.use_backend({!r}):
    runpy.run_path("examples/digits.py", run_name="__main__")"""
SUMMARY_LINE_COUNT = 5


def list_gpu_suites() -> list[str]:
    suites = [name for name in list_suites() if name not in CPU_SUITES]
    return sorted(suites, key=lambda name: [*RANKED_SUITES, name].index(name))


def count_workers(stage_name: str, selected_names: Sequence[str]) -> int:
    """Divides the cores among the selected stages that have workers."""
    total_weight = sum(CORE_WEIGHTS.get(name, 0) for name in {stage_name, *selected_names})
    return min(max(os.cpu_count() * CORE_WEIGHTS[stage_name] // total_weight, 2), 12)


def list_test_stages(args: argparse.Namespace) -> list[Stage]:
    def build_command(stage_name: str, selection: Sequence[str]) -> list[str]:
        command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--disable-warnings", "--durations=10"]
        command += ["-p", "no:cacheprovider", "-p", "bench.failure_plugin", "--continue-on-collection-errors"]
        command += [
            "--timeout=150",
            "--timeout-method=thread",
            "--max-worker-restart=100",
            "--dist=worksteal",
        ]
        return [*command, f"--numprocesses={count_workers(stage_name, args.stages)}", *selection]

    tests = build_command("tests", ["-k", "(triton or gpu) and not machine_code and not host_cost"])
    memcheck = build_command("sanitizer", ["-k", "triton"])
    memcheck = ["compute-sanitizer", "--error-exitcode=1", "--target-processes=all", *memcheck]
    selection = shlex.split(args.tests)
    return [
        Stage("tests", tests + selection),
        # torch's caching allocator would hide an access just past a tensor.
        Stage(
            "sanitizer", memcheck + (selection or SANITIZED_TESTS), {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        ),
    ]


def list_phases(args: argparse.Namespace, scratch_directory: str) -> list[Phase]:
    python, device, is_dry_run = sys.executable, f"--device={args.device}", args.device == "cpu"
    digits = [python, "-c", RUN_DIGITS.format("cpu" if is_dry_run else "triton"), device]
    digits += [f"--steps={20 if is_dry_run else 6000}", f"--output={args.output.with_suffix('.png')}"]
    bench = [python, "-m", "bench", *args.suites, device, f"--match={args.match}", "--targets-first"]
    warmup = ["--check-only", f"--processes={count_workers('warmup', args.stages)}"]
    untimed_stages = [
        Stage("check", [python, "-m", "fmkernels", "check", device]),
        *list_test_stages(args),
        Stage("digits", digits, {"TQDM_DISABLE": "1"}),
        Stage("warmup", [*bench, *warmup, f"--skip-baselines={EAGER_BASELINES}"]),
    ]
    for stage in untimed_stages:
        stage.variables = {**stage.variables, "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}

    # The profiler slows every later launch of its process, so GPU time is measured in a second pass.
    timing = [*bench, "--runs=1", "--seconds=0.08", f"--output={scratch_directory}"]
    timing.append(f"--records={args.output.with_suffix('.jsonl')}")
    case_timeout = {"PYTEST_ADDOPTS": "--timeout=45 --timeout-method=thread"}
    phases = [
        Phase(0, [Stage("build", [python, "setup.py", "-q", "build_ext", "--inplace"])]),
        Phase(210, untimed_stages),
        Phase(220, [Stage("timings", [*timing, "--wall-only"], case_timeout)]),
        Phase(60, [Stage("profile", [*timing, "--gpu-only"], case_timeout)]),
        Phase(100, [Stage("sweep", [python, "-m", "bench.sweep"])]),
    ]
    for phase in phases:
        phase.stages = [stage for stage in phase.stages if stage.name in args.stages]
    return [phase for phase in phases if phase.stages]


def format_summary(results: Sequence[StageResult]) -> str:
    """Returns a table of the stages, and each stage's failed tests and last lines."""
    rows = [[result.name, result.status, f"{result.seconds:.0f}"] for result in results]
    sections = [report.format_table(["Stage", "Result", "Seconds"], rows)]
    for result in results:
        failures = [line for line in result.lines if line.startswith("FAILED ")]
        last_lines = result.lines if result.name in ("check", "sweep") else result.lines[-SUMMARY_LINE_COUNT:]
        sections.append("\n".join([f"## {result.name}\n\n```", *dict.fromkeys(failures + last_lines), "```"]))
    return "\n\n".join(sections)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default="gpu-results.md", help="the summary (default: %(default)s)")
    add("--device", default="cuda", help="cpu is a dry run of a few tests and cases (default: %(default)s)")
    add("--minutes", type=float, default=20, help="for all stages (default: %(default)s)")
    add("--stages", nargs="+", choices=STAGE_NAMES, default=STAGE_NAMES[:-1], help="default: all but sweep")
    add("--suites", nargs="+", choices=list_suites(), default=list_gpu_suites(), help="default: %(default)s")
    add("--match", default="", metavar="REGEX", help="select the cases whose 'operation | size' matches")
    add("--tests", default="", metavar="ARGUMENTS", help="pytest arguments that select the tests, in quotes")
    args = parser.parse_args(argv)
    if not args.minutes > 0:
        parser.error(f"--minutes must be positive, got {args.minutes}")
    if args.output.suffix in (".log", ".jsonl", ".png"):
        parser.error(
            f"--output must not end in {args.output.suffix}, which names another of the output files"
        )
    if args.device == "cpu":
        args.match, args.tests = args.match or r"^2-D toy \|", args.tests or "tests/integration/test_gpu.py"
    else:
        import torch

        if not torch.cuda.is_available():
            parser.error("torch finds no GPU; --device cpu is a dry run without one")
    args.output = args.output.absolute()
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args, results = parse_arguments(argv), []
    records_path, log_path = args.output.with_suffix(".jsonl"), args.output.with_suffix(".log")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    if "timings" in args.stages:
        records_path.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch_directory:
        for result in run_phases(list_phases(args, scratch_directory), 60 * args.minutes, log_path):
            print(f"{result.name}: {result.status} after {result.seconds:.0f} s", flush=True)
            results.append(result)
            pages = report.format_pages(read_records(records_path), kernels=True)
            args.output.write_text("\n\n".join([format_summary(results), *pages.values()]) + "\n")
    print(f"saved {args.output} and {log_path}")
    return int(any(result.status not in ("passed", "skipped") for result in results))


if __name__ == "__main__":
    sys.exit(main())
