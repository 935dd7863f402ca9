"""The GPU command and its stage runner."""

import sys

import psutil
import pytest

from bench import gpu, stages
from bench.stages import Phase, Stage


def make_stage(name, code):
    return Stage(name, [sys.executable, "-c", code])


def test_later_phases_run_after_a_failure_or_timeout(tmp_path):
    hangs = "import subprocess; child = subprocess.Popen(['sleep', '600']); print(child.pid); child.wait()"
    phases = [
        Phase(3, [make_stage("hangs", hangs)]),
        Phase(
            100, [make_stage("fails", "raise ValueError('the cause')"), Stage("absent", ["no-such-program"])]
        ),
        Phase(100, [make_stage("passes", "print('a figure')")]),
    ]
    seconds = sum(phase.time_weight for phase in phases)
    results = {result.name: result for result in stages.run_phases(phases, seconds, tmp_path / "stages.log")}
    statuses = {name: result.status for name, result in results.items()}
    assert statuses == {"hangs": "timed out", "fails": "failed", "absent": "skipped", "passes": "passed"}
    child_id = int(results["hangs"].lines[0])
    assert not psutil.pid_exists(child_id) or psutil.Process(child_id).status() == psutil.STATUS_ZOMBIE
    log_lines = (tmp_path / "stages.log").read_text().splitlines()
    assert {f"[hangs] {child_id}", "[fails] ValueError: the cause", "[passes] a figure"} <= set(log_lines)


def test_prerequisite_is_not_limited_to_a_share_of_the_budget(tmp_path):
    phases = [
        Phase(0, [make_stage("slow", "import time; time.sleep(1)")]),
        Phase(1, [make_stage("next", "")]),
    ]
    assert [x.status for x in stages.run_phases(phases, 120, tmp_path / "stages.log")] == ["passed", "passed"]


def test_stages_of_a_phase_run_side_by_side_and_are_logged_at_once(tmp_path):
    log_path = tmp_path / "stages.log"
    code = "import time\nprint('ready')\nwhile '[{}] ready' not in open({!r}).read(): time.sleep(0.01)"
    phase = Phase(1, [make_stage(name, code.format(other, str(log_path))) for name, other in ("ab", "ba")])
    assert [result.status for result in stages.run_phases([phase], 120, log_path)] == ["passed", "passed"]


def test_selected_stages_and_suites_are_the_only_ones_run():
    args = gpu.parse_arguments(["--device=cpu", "--stages", "timings", "tests", "--suites", "jobs", "field"])
    (tests,), (timings,) = (phase.stages for phase in gpu.list_phases(args, "scratch"))
    assert (tests.name, timings.name) == ("tests", "timings")
    assert [name for name in timings.command if name in gpu.list_suites()] == ["jobs", "field"]


@pytest.mark.parametrize("path", gpu.SANITIZED_TESTS)
def test_sanitized_tests_exist(path):
    assert (stages.ROOT / path).exists()
