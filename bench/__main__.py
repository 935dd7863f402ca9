"""Times fmkernels and its baselines: `python -m bench [suite ...]`. Run it on an idle machine.

This front end runs `pytest bench` in new processes, resumes after a crash, and writes the result pages.
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import pytest

from bench import report
from bench.harness import list_suites
from bench.records import append_record, merge_runs, read_records, select_latest_results

ROOT = Path(__file__).parents[1]
FORWARDED_OPTIONS = ("device", "match", "skip_baselines", "wall_only", "gpu_only", "targets_first")


def find_suite_path(name: str) -> str | None:
    """Returns the file of a suite, given its name in `bench.cases` or its full dotted module name."""
    try:
        spec = importlib.util.find_spec(name if "." in name else f"bench.cases.{name}")
    except ModuleNotFoundError:
        return None
    return spec and spec.origin


def build_pytest_command(args: argparse.Namespace, records_path: Path, run_name: str) -> list[str]:
    # bench/conftest.py is loaded as a plugin, so that it also applies to a suite outside bench/.
    command = [sys.executable, "-m", "pytest", *map(find_suite_path, args.suites), "--noconftest"]
    for plugin in ("bench.conftest", "bench.failure_plugin", "no:cacheprovider", "no:logging", "no:warnings"):
        command += ["-p", plugin]
    command += ["-q", "--tb=short", "--continue-on-collection-errors", f"--config-file={ROOT}/pyproject.toml"]
    command += ["--no-summary", "--benchmark-quiet", f"--benchmark-max-time={args.seconds}"]
    command += [f"--records={records_path}", f"--run={run_name}"]
    for name in FORWARDED_OPTIONS:
        if value := getattr(args, name):
            command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    if args.check_only:
        command.append("--benchmark-disable")
    if args.processes > 1:
        command += [f"--numprocesses={args.processes}", "--maxschedchunk=3", "--max-worker-restart=100"]
    return command


def run_suites(args: argparse.Namespace, records_path: Path, run_name: str, deadline: float | None) -> None:
    """Runs each case once. After a crash, a new process resumes at the next implementation."""
    command = build_pytest_command(args, records_path, run_name)
    variables = {"KINETO_LOG_LEVEL": "6", **os.environ}  # The profiler logs each start and stop.
    while True:
        previous_count, timeout = len(read_records(records_path)), deadline and deadline - time.monotonic()
        exit_code = subprocess.run(command, cwd=ROOT, env=variables, stdout=2, timeout=timeout).returncode
        results = select_latest_results(read_records(records_path)[previous_count:])
        unfinished = [result for result in results if result["status"] == "started"]
        for result in unfinished:
            append_record(records_path, result | {"status": "failed", "reason": f"exit code {exit_code}"})
        has_crashed = unfinished or exit_code not in list(pytest.ExitCode)
        if not results and exit_code != pytest.ExitCode.NO_TESTS_COLLECTED:
            sys.exit(f"pytest ended before its first case, with exit code {exit_code}")
        if not has_crashed or args.processes > 1:  # xdist restarts its own workers.
            return


def collect_records(args: argparse.Namespace, records_path: Path) -> list[dict]:
    deadline, run_prefix = args.timeout and time.monotonic() + args.timeout, "profile " * args.gpu_only
    try:
        run_suites(args, records_path, f"{run_prefix}1", deadline)
        is_cpu = report.get_environment(read_records(records_path))["device_type"] == "cpu"
        for run_index in range(1, args.runs or (3 if is_cpu and not args.check_only else 1)):
            run_suites(args, records_path, f"{run_prefix}{run_index + 1}", deadline)
    except subprocess.TimeoutExpired:
        print(f"\nstopped after --timeout={args.timeout:g} seconds", file=sys.stderr)
    return read_records(records_path)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add(
        "suites", nargs="*", help=f"any of {', '.join(list_suites())}, or a dotted module name (default: all)"
    )
    add("--device", help="default: cuda if available, else cpu")
    add("--match", default="", metavar="REGEX", help="select the cases whose 'operation | size' matches")
    add("--skip-baselines", metavar="REGEX", help="leave out the baselines whose name matches")
    add("--targets-first", action="store_true", help="run the cases that have a target before the others")
    add("--runs", type=int, help="repetitions, each in a new process (default: 3 on a CPU, 1 on a GPU)")
    add("--seconds", type=float, default=0.3, help="sampling time per implementation (default: %(default)s)")
    add("--wall-only", action="store_true", help="do not measure GPU time with the profiler")
    add("--gpu-only", action="store_true", help="measure GPU time and no wall time")
    add("--kernels", action="store_true", help="also list the GPU time of each of our kernels")
    add("--check-only", action="store_true", help="check results and fill compiler caches; time nothing")
    add("--processes", type=int, default=1, help="parallel processes; requires --check-only")
    add("--timeout", type=float, help="stop after this many seconds, and report the finished cases")
    add("--output", type=Path, help="output directory (default: bench/results, for complete suites only)")
    add("--records", type=Path, help="append each result to this file, and resume after its last one")
    add("--report", type=Path, action="append", help="time nothing, and write the pages of this records file")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.suites if not find_suite_path(name)]:
        parser.error(f"unknown suite {', '.join(unknown)}; choose from {', '.join(list_suites())}")
    for name in ("runs", "seconds", "processes", "timeout"):
        if (value := getattr(args, name)) is not None and not value > 0:
            parser.error(f"--{name} must be positive, got {value}")
    for pattern in (args.match, args.skip_baselines or ""):
        try:
            re.compile(pattern)
        except re.error as error:
            parser.error(f"invalid regular expression {pattern!r}: {error}")
    if args.processes > 1 and not args.check_only:
        parser.error("--processes requires --check-only: parallel processes would disturb the timings")
    if missing := [str(path) for path in args.report or [] if not path.is_file()]:
        parser.error(f"--report requires a file written with --records; {', '.join(missing)} is not a file")
    args.suites = args.suites or list_suites()
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    if args.report:
        records = [record for path in args.report for record in read_records(path)]
    else:
        with tempfile.TemporaryDirectory() as directory:
            records = collect_records(args, (args.records or Path(directory, "records.jsonl")).absolute())
    names = {name.rpartition(".")[2] for name in args.suites}
    pages = {
        suite: page for suite, page in report.format_pages(records, args.kernels).items() if suite in names
    }
    if not pages:
        sys.exit(f"no case of {', '.join(args.suites)} that matches {args.match!r} ran on this device")
    rows = merge_runs(records)
    unimported_suites = {row["suite"] for row in rows if row["operation"] == "import"}
    is_partial = args.match or args.skip_baselines or args.timeout or args.gpu_only
    for suite, page in pages.items():
        print(page)
        if not args.check_only and (args.output or not (is_partial or suite in unimported_suites)):
            machine_name = report.format_machine_name(report.get_environment(records))
            directory = (args.output or ROOT / "bench" / "results") / machine_name
            directory.mkdir(parents=True, exist_ok=True)
            (directory / f"{suite}.md").write_text(page)
    return int(any(row["status"] == "failed" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
