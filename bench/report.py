"""Formats the records of `bench.records` as Markdown."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from heapq import nlargest

from bench.harness import COPY, OURS, Target
from bench.records import merge_runs

METRICS = {"wall": "wall time", "gpu": "GPU time", "peak_bytes": "peak memory"}


def group_by_case(rows: list[dict]) -> dict[tuple[str, str], dict[str, dict]]:
    """Maps (operation, size) to its timed rows, by implementation name."""
    cases: dict[tuple[str, str], dict[str, dict]] = defaultdict(dict)
    for row in rows:
        if "peak_bytes" in row:
            cases[row["operation"], row["size"]][row["implementation"]] = row
    return cases


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _format_records(records: list[dict[str, str]]) -> str:
    """Formats dicts with the same keys as a table, without the columns that are empty in every row."""
    header = [name for name in (records[0] if records else ()) if any(record[name] for record in records)]
    return format_table(header, [[record[name] for name in header] for record in records]) if header else ""


def format_duration(seconds: float) -> str:
    unit, scale = ("us", 1e6) if seconds < 999.5e-6 else ("ms", 1e3) if seconds < 0.9995 else ("s", 1)
    return f"{seconds * scale:.3g} {unit}"


def compute_speedup(case: dict[str, dict], baselines: Sequence[str], metric: str) -> float | None:
    """Returns the best baseline's `metric` divided by ours, or None if one of them was not measured."""
    ours = case.get(OURS, {})
    rows = [ours.get("copy", {}) if name == COPY else case.get(name, {}) for name in baselines]
    if metric == "peak_bytes" and all(metric in row for row in (ours, *rows)):
        return max(min(row[metric] for row in rows), 1) / max(ours[metric], 1)  # A call may allocate nothing.
    if not all(row.get(metric) for row in (ours, *rows)):
        return None
    return min(row[metric] for row in rows) / ours[metric]


def format_timings(rows: list[dict]) -> str:
    """Bandwidth is computed from GPU time where that was measured, and otherwise from wall time."""
    records = []
    for (operation, size), case in group_by_case(rows).items():
        for index, (name, row) in enumerate(case.items()):
            speedups = {key: name != OURS and compute_speedup(case, [name], key) for key in METRICS}
            metric = "gpu" if row.get("gpu") else "wall"
            copy_seconds = metric in row and row.get("copy", {}).get(metric)
            launch_count = sum(count for count, _ in row.get("kernels", {}).values())
            records.append({
                "Operation": "" if index else operation,
                "Size": "" if index else size,
                "Implementation": name,
                "Wall time": format_duration(row["wall"]) if "wall" in row else "",
                "Our speedup": f"{speedups['wall']:.2f}x" if speedups["wall"] else "",
                "GPU time": format_duration(row["gpu"]) if row.get("gpu") else "",
                "Our GPU speedup": f"{speedups['gpu']:.2f}x" if speedups["gpu"] else "",
                "Launches": f"{launch_count:.0f}" if launch_count else "",
                "GB/s": f"{row['bytes_moved'] / row[metric] / 1e9:.1f}" if copy_seconds else "",
                "Of copy bandwidth": f"{copy_seconds / row[metric]:.0%}" if copy_seconds else "",
                "Peak MiB": f"{row['peak_bytes'] / 2**20:.2f}",
            })  # fmt: skip
    return _format_records(records)


def format_targets(rows: list[dict], targets: list[Target], device_type: str) -> str:
    """Leaves out a target unless all of its sizes and baselines were measured."""
    cases, records = group_by_case(rows), []
    for target in targets:
        speedups = [
            compute_speedup(cases.get((target.operation, size), {}), target.baselines, target.metric)
            for size in target.sizes
        ]
        if target.device_type != device_type or not all(speedups):
            continue
        measured = statistics.geometric_mean(speedups)
        prefixes = {size.partition("[")[0] for size in target.sizes}
        common_prefix = prefixes.pop() if len(prefixes) == 1 else ""
        records.append({
            "Operation": target.operation,
            "Size": target.sizes[0] if len(speedups) == 1 else f"{common_prefix}mean of {len(speedups)}",
            "Against the best of": ", ".join(target.baselines),
            "Metric": METRICS[target.metric] if device_type == "cuda" or target.metric != "wall" else "",
            "Target": f"{target.speedup:.3g}x",
            "Measured": f"{measured:.2f}x",
            "Result": "met" if measured >= target.speedup else "missed",
        })  # fmt: skip
    return _format_records(records)


def format_kernels(rows: list[dict]) -> str:
    """Lists the six slowest kernels of OURS in each case."""
    return _format_records([
        {
            "Operation": row["operation"],
            "Size": row["size"],
            "Kernel": name[:60],
            "Launches": f"{launch_count:g}",
            "GPU time": format_duration(seconds),
        }
        for row in rows
        if row["implementation"] == OURS
        for name, (launch_count, seconds) in nlargest(6, row.get("kernels", {}).items(), lambda x: x[1][1])
    ])  # fmt: skip


def format_errors(rows: list[dict]) -> str:
    columns = ("operation", "size", "implementation", "status", "reason")
    return _format_records([{key.title(): row[key] for key in columns} for row in rows if "reason" in row])


def format_machine_name(environment: dict) -> str:
    """Returns the name of a machine's results directory, such as "amd-epyc-avx2-x2"."""
    is_gpu = environment["device_type"] == "cuda"
    name = ("{hardware}" if is_gpu else "{hardware} {instruction_set} x{threads}").format(**environment)
    return re.sub(r"\W+", "-", name.lower()).strip("-")


def get_environment(records: list[dict]) -> dict:
    return next(record for record in reversed(records) if record["kind"] == "environment")


def format_page(suite: str, records: list[dict], environment: dict, kernels: bool) -> str:
    rows = merge_runs(records)
    targets = {record["kind"]: record for record in records}.get("suite", {}).get("targets", [])
    run_count = max(len({record["run"] for record in records if "wall" in record}), 1)
    versions = ", ".join(f"{name} {version}" for name, version in environment["versions"].items())
    machine = "{hardware}, {threads} threads, {instruction_set}; {date}.".format(**environment)
    passed_count = sum(row["status"] == "passed" for row in rows)
    sections = [
        f"### {suite}",
        f"{machine} Runs: {run_count}.\nPython {environment['python']}, {versions}.",
        format_targets(rows, [Target(**target) for target in targets], environment["device_type"]),
        format_timings(rows) or f"{passed_count} of {len(rows)} implementations passed their checks.",
        format_kernels(rows) if kernels else "",
        format_errors(rows),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def format_pages(records: list[dict], kernels: bool = False) -> dict[str, str]:
    """Returns a Markdown page for each suite that has a result."""
    suites = dict.fromkeys(record["suite"] for record in records if record["kind"] == "result")
    return {
        suite: format_page(
            suite,
            [record for record in records if record.get("suite") == suite],
            get_environment(records),
            kernels,
        )
        for suite in suites
    }
