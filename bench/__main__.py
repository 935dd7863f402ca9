"""Times fmkernels and its baselines: `python -m bench [suite ...]`. Run it on an idle machine."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import report
from bench.harness import Target, list_suites

ROOT = Path(__file__).parents[1]


def run_worker(options: dict, deadline: float | None) -> tuple[list[dict], str]:
    """Runs one `bench.worker` process. Returns its records, and a description of how it ended."""
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "records.jsonl")
        log_path.touch()
        command = [sys.executable, "-m", "bench.worker", json.dumps({**options, "log_path": str(log_path)})]
        timeout = deadline and deadline - time.monotonic()
        variables = {"KINETO_LOG_LEVEL": "6", **os.environ}  # The profiler logs each start and stop.
        try:
            process = subprocess.run(command, cwd=ROOT, env=variables, timeout=timeout)
            outcome = f"exit code {process.returncode}"
        except subprocess.TimeoutExpired:
            outcome = "timeout"
        return [json.loads(line) for line in log_path.read_text().split("\n")[:-1]], outcome


def run_shard(options: dict, first_index: int, deadline: float | None) -> list[dict]:
    """Runs every `processes`-th case from `first_index`. After a crash, a new worker resumes at the next."""
    records: list[dict] = []
    while True:
        new_records, outcome = run_worker({**options, "first_index": first_index}, deadline)
        records += new_records
        if new_records and new_records[-1]["kind"] == "end":
            return records
        started = [record for record in new_records if record["kind"] == "start"]
        if not started and outcome == "timeout" and records:
            return records
        if not started:
            sys.exit(f"the benchmark process ended before its first case: {outcome}")
        failure = {"kind": "result", "implementation": "process", "status": "failed", "reason": outcome}
        records.append(started[-1] | failure)
        if outcome == "timeout":
            return records
        first_index = started[-1]["index"] + options["processes"]


def collect_records(args: argparse.Namespace) -> tuple[list[dict], int]:
    """Returns the records of all runs, and the number of runs."""
    options = {name: value for name, value in vars(args).items() if name != "output"}
    deadline = args.timeout and time.monotonic() + args.timeout

    def run_once() -> list[dict]:
        with ThreadPoolExecutor(args.processes) as pool:
            shards = pool.map(lambda index: run_shard(options, index, deadline), range(args.processes))
            return [record for shard in shards for record in shard]

    records, run_count = run_once(), 1
    default_run_count = 1 if args.check_only or records[0]["device_type"] == "cuda" else 3
    while run_count < (args.runs or default_run_count) and not (deadline and time.monotonic() > deadline):
        records += run_once()
        run_count += 1
    return records, run_count


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add(
        "suites", nargs="*", help=f"any of {', '.join(list_suites())}, or a dotted module name (default: all)"
    )
    add("--device", help="default: cuda if available, else cpu")
    add("--match", default="", metavar="REGEX", help="select the cases whose 'operation | size' matches")
    add("--skip-baselines", metavar="REGEX", help="leave out the baselines whose name matches")
    add("--runs", type=int, help="repetitions, each in a new process (default: 3 on a CPU, 1 on a GPU)")
    add("--seconds", type=float, default=0.3, help="sampling time per implementation (default: %(default)s)")
    add("--wall-only", action="store_true", help="do not measure GPU time with the profiler")
    add("--kernels", action="store_true", help="also list the GPU time of each of our kernels")
    add("--check-only", action="store_true", help="check results and fill compiler caches; time nothing")
    add("--processes", type=int, default=1, help="parallel processes; requires --check-only")
    add("--timeout", type=float, help="stop after this many seconds, and report the finished cases")
    add("--output", type=Path, help="output directory (default: bench/results, for complete suites only)")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.suites if "." not in name and name not in list_suites()]:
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
    args.suites = args.suites or list_suites()
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    records, run_count = collect_records(args)
    environment = records[0]
    targets = {record["suite"]: record["targets"] for record in records if record["kind"] == "suite"}
    results = report.merge_runs([record for record in records if record["kind"] == "result"])
    if not results:
        sys.exit(f"no {environment['device_type']} case of {', '.join(args.suites)} matches {args.match!r}")
    for suite in args.suites:
        if not (rows := [row for row in results if row["suite"] == suite]):
            continue
        suite_targets = [Target(**target) for target in targets.get(suite, [])]
        page = report.format_page(suite, rows, suite_targets, environment, run_count, args.kernels)
        print(page)
        is_complete = suite in targets and not (args.match or args.skip_baselines or args.timeout)
        if not args.check_only and (args.output or is_complete):
            directory = (args.output or ROOT / "bench" / "results") / report.format_machine_name(environment)
            directory.mkdir(parents=True, exist_ok=True)
            (directory / f"{suite}.md").write_text(page)
    return int(any(row["status"] == "failed" for row in results))


if __name__ == "__main__":
    sys.exit(main())
