"""The benchmark harness and its reports. No speed is asserted here."""

import re

import pytest

from bench import report
from bench.__main__ import main
from bench.harness import COPY, OURS, Target


def test_failing_cases_do_not_affect_other_cases(tmp_path):
    options = [
        "--device=cpu",
        "--runs=1",
        "--seconds=0.001",
        "--match=^(?!unselected)",
        f"--output={tmp_path}",
    ]
    assert main(["tests.bench.faulty_suite", *options]) == 1
    (page,) = (re.sub(" +", " ", path.read_text()) for path in tmp_path.glob("*/*.md"))
    assert "| raises | 1 | ours | failed | ZeroDivisionError" in page
    assert "| crashes | 1 | process | failed | exit code 7" in page
    assert "| incorrect | failed | AssertionError: incorrect returned 2" in page
    assert "| uninstalled | skipped | missing_baseline_package is not installed" in page
    assert "| absent | skipped" in page
    assert re.search(r"\| succeeds \| 1 \| correct \| 1e\+06x \| [\d.]+x \| missed", page)
    assert "unselected" not in page and "requires CUDA" not in page


@pytest.mark.parametrize("arguments", [["nope"], ["--processes=2"], ["--runs=0"], ["--match=("]])
def test_invalid_arguments_are_rejected(arguments, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert (
        re.split("=", arguments[0])[0].replace("--match", "'('") in capsys.readouterr().err.splitlines()[-1]
    )


@pytest.mark.parametrize(
    ("baselines", "metric", "expected"),
    [
        (["slow", "fast"], "wall", "4.00x | met"),
        (["slow", "fast"], "gpu", "2.00x | missed"),
        ([COPY], "wall", "0.50x | missed"),
    ],
)
def test_target_is_geometric_mean_against_fastest_baseline(baselines, metric, expected):
    times = {"a": {OURS: 1, "fast": 2, "slow": 9}, "b": {OURS: 1, "fast": 8, "slow": 9}}
    rows = [
        {"operation": "op", "size": size, "implementation": name, "copy": {"wall": 0.5}}
        | {"wall": seconds, "gpu": 2 if name == OURS else seconds}
        for size, case in times.items()
        for name, seconds in case.items()
    ]
    table = report.format_targets(rows, [Target("op", ["a", "b"], baselines, 3, "cuda", metric)], "cuda")
    assert expected in re.sub(" +", " ", table)


def test_runs_merge_to_the_median_unless_one_failed():
    key = {"suite": "suite", "operation": "op", "size": "1", "implementation": OURS}
    runs = [key | {"status": "passed", "wall": seconds} for seconds in (9, 1, 2)]
    assert report.merge_runs(runs) == [runs[2]]
    failure = key | {"status": "failed", "reason": "error"}
    assert report.merge_runs([*runs, failure]) == [failure]
