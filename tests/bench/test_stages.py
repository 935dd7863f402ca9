"""The GPU command's stage runner."""

import sys

from bench import gpu


def make_stage(name, code, time_weight=10):
    return gpu.Stage(name, time_weight, [sys.executable, "-uc", code])


def test_later_stages_run_after_a_failure_or_timeout(tmp_path):
    stages = [
        make_stage("hangs", "import time; print('begun'); time.sleep(600)", time_weight=1),
        make_stage("fails", "raise ValueError('the cause')"),
        gpu.Stage("absent", 1, ["no-such-program"]),
        make_stage("passes", "print('a figure')"),
    ]
    results = gpu.run_stages(stages, 66, tmp_path / "results.md")
    assert [result.status for result in results] == ["timed out", "failed", "skipped", "passed"]
    assert all(words in (tmp_path / "results.md").read_text() for words in ("begun", "the cause", "a figure"))
