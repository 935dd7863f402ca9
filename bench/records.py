"""A JSON Lines file of results, each appended as it arrives. pytest-benchmark saves only when a session ends.

A record's "kind" is "environment", "suite" (its targets) or "result". A result is saved twice: with the
status "started", and then as "passed", "skipped" or "failed". A killed process therefore loses one result.
"""

import json
import statistics
from collections import defaultdict
from pathlib import Path

KEY_FIELDS = ("suite", "operation", "size", "implementation")


def get_key(result: dict) -> tuple[str, ...]:
    return tuple(result[name] for name in KEY_FIELDS)


def append_record(path: Path, record: dict) -> None:
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")


def read_records(path: Path) -> list[dict]:
    """Returns the complete lines of `path`, or none if the file does not exist."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def select_latest_results(records: list[dict]) -> list[dict]:
    """Returns the last result of each implementation in each run."""
    return list({(x["run"], get_key(x)): x for x in records if x["kind"] == "result"}.values())


def merge_runs(records: list[dict]) -> list[dict]:
    """Returns one row per implementation of a case: the median over runs, or the failure if one failed."""
    groups = defaultdict(list)
    for result in select_latest_results(records):
        groups[get_key(result)].append(result)
    return [_merge_results(results) for results in groups.values()]


def _merge_results(results: list[dict]) -> dict:
    if failure := next((result for result in results if result["status"] == "failed"), None):
        return failure
    if not (passed := [result for result in results if result["status"] == "passed"]):
        return {"reason": "the run was stopped"} | results[0]
    row = {name: value for result in passed for name, value in result.items()}
    for metric in row.keys() & {"wall", "gpu"}:
        row[metric] = statistics.median(result[metric] for result in passed if metric in result)
    return row
