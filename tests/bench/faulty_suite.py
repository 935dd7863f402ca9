"""A benchmark suite in which cases fail in each way that the harness must survive."""

import os

from bench.harness import OURS, Case, Target, Workload


def build_workload(device):
    def import_missing_package():
        import missing_baseline_package  # noqa: F401

    def check_result(name, result):
        assert result == 1, f"{name} returned {result}"

    implementations = {OURS: lambda: 1, "correct": lambda: 1, "incorrect": lambda: 2}
    return Workload({**implementations, "uninstalled": import_missing_package}, check_result, bytes_moved=64)


CASES = [
    Case("raises", "1", [], lambda device: 1 / 0),
    Case("crashes", "1", [], lambda device: os._exit(7)),
    Case("unselected", "1", [], lambda device: os._exit(8)),
    Case("requires CUDA", "1", [], lambda device: os._exit(9), device_types=["cuda"]),
    Case("succeeds", "1", ["incorrect", "uninstalled", "absent", "correct"], build_workload),
]
TARGETS = [Target("succeeds", ["1"], ["correct"], 1e6)]
