"""The benchmark harness and its reports. No speed is asserted here."""

import json
import re

import pytest

from bench import records, report
from bench.__main__ import main
from bench.harness import COPY, OURS, Target
from tests.helpers.subprocesses import run_python


@pytest.fixture(autouse=True)
def hide_xdist_worker(monkeypatch):
    """pytest-benchmark times nothing in a process that inherits this variable."""
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)


def read_page(directory):
    (path,) = directory.glob("*/*.md")
    return re.sub(" +", " ", path.read_text())


def test_failing_cases_do_not_affect_other_cases(tmp_path):
    suite, records_path = "tests.bench.faulty_suite", tmp_path / "records.jsonl"
    options = ["--device=cpu", "--runs=1", "--seconds=0.001", "--match=^(?!unselected)"]
    assert main([suite, *options, f"--records={records_path}", f"--output={tmp_path / 'run'}"]) == 1
    page = read_page(tmp_path / "run")
    assert "| raises | 1 | ours | failed | ZeroDivisionError" in page
    assert "| crashes | 1 | ours | failed | exit code 7" in page
    assert "| incorrect | failed | AssertionError: incorrect returned 2" in page
    assert "| uninstalled | skipped | missing_baseline_package is not installed" in page
    assert "| absent | skipped" in page
    assert re.search(r"\| succeeds \| 1 \| correct \| 1e\+06x \| [\d.]+x \| missed", page)
    assert "unselected" not in page and "requires CUDA" not in page

    # A kill can leave an incomplete last line.
    records_path.write_text(records_path.read_text() + '{"kind": "res')
    assert main([suite, f"--report={records_path}", f"--output={tmp_path / 'report'}"]) == 1
    assert read_page(tmp_path / "report") == page


def test_pytest_selects_and_saves_benchmarks(tmp_path):
    options = ["-k", "Euler and fp32 and 512", "--skip-baselines=compiled", "--benchmark-max-time=0.001"]
    process = run_python("-m", "pytest", "bench", *options, f"--benchmark-json={tmp_path / 'results.json'}")
    benchmarks = json.loads((tmp_path / "results.json").read_text())["benchmarks"]
    assert {entry["params"]["implementation"] for entry in benchmarks} >= {OURS, "eager", "lerp, add"}
    for entry in benchmarks:
        assert entry["extra_info"]["wall"] == entry["stats"]["median"]
        assert entry["extra_info"]["peak_bytes"] >= 512 * 2 * 4
    assert re.search(r"\| guided Euler step +\| fp32 \[512,2\] +\| eager +\| 1x", process.stdout)


@pytest.mark.parametrize(
    "arguments", [["nope"], ["no.such"], ["--processes=2"], ["--runs=0"], ["--match=("], ["--report=absent"]]
)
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
        (["slow", "fast"], "peak_bytes", "5.00x | met"),
        ([COPY], "wall", "0.50x | missed"),
    ],
)
def test_target_is_geometric_mean_against_fastest_baseline(baselines, metric, expected):
    times = {"a": {OURS: 1, "fast": 2, "slow": 9}, "b": {OURS: 1, "fast": 8, "slow": 9}}
    rows = [
        {"operation": "op", "size": size, "implementation": name, "copy": {"wall": 0.5}}
        | {"wall": seconds, "gpu": 2 if name == OURS else seconds, "peak_bytes": 10 if name == OURS else 50}
        for size, case in times.items()
        for name, seconds in case.items()
    ]
    table = report.format_targets(rows, [Target("op", ["a", "b"], baselines, 3, "cuda", metric)], "cuda")
    assert expected in re.sub(" +", " ", table)


def test_runs_merge_to_the_median_unless_one_failed():
    key = {"kind": "result", "suite": "suite", "operation": "op", "size": "1", "implementation": OURS}
    runs = [key | {"run": str(seconds), "status": "passed", "wall": seconds} for seconds in (9, 2, 1)]
    profiled = key | {"run": "profile", "status": "passed", "gpu": 7}
    (row,) = records.merge_runs([*runs, profiled, key | {"run": "killed", "status": "started"}])
    assert (row["status"], row["wall"], row["gpu"]) == ("passed", 2, 7)
    failure = key | {"run": "4", "status": "failed", "reason": "error"}
    assert records.merge_runs([*runs, failure]) == [failure]
