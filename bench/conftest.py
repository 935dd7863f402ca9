"""Collects each module of `bench.cases` as pytest-benchmark tests: one per implementation of each case."""

import dataclasses
import gc
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

from bench import measure, records, report
from bench.harness import OURS, Case, Workload

RECORDS = pytest.StashKey[list[dict]]()


def pytest_addoption(parser):
    add = parser.getgroup("fmkernels benchmarks").addoption
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", type=torch.device, default=default_device, help="default: cuda if available, else cpu")
    add("--match", default="", metavar="REGEX", help="select the cases whose 'operation | size' matches")
    add("--skip-baselines", metavar="REGEX", help="leave out the baselines whose name matches")
    add("--wall-only", action="store_true", help="do not measure GPU time with the profiler")
    add("--gpu-only", action="store_true", help="measure GPU time and no wall time")
    add("--targets-first", action="store_true", help="run the cases that have a target before the others")
    add("--records", metavar="PATH", help="append each result to this file, and resume after its last one")
    add("--run", default="1", help="the name of this run in --records")


def save_record(config: pytest.Config, kind: str, **fields: object) -> None:
    record = {"kind": kind, "run": config.option.run, **fields}
    config.stash.setdefault(RECORDS, []).append(record)
    if config.option.records:
        records.append_record(Path(config.option.records), record)


@pytest.fixture(scope="module")
def workload(request) -> Workload:
    """The inputs of one case, which its implementations share."""
    # The previous case's CUDA graphs are freed now, since a collection during a capture invalidates it.
    gc.collect()
    torch.cuda.empty_cache()
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    torch.manual_seed(0)
    return request.param.build(request.config.option.device)


def test_case(benchmark, workload: Workload, implementation: str, pytestconfig) -> None:
    """Checks one implementation's result, and then measures it."""
    if implementation != OURS and implementation not in workload.implementations:
        pytest.skip("not available")
    call, options = workload.implementations[implementation], pytestconfig.option
    workload.check_result(implementation, call())
    measure.synchronize(options.device)
    if benchmark.disabled:
        return benchmark(lambda: None)
    results, gpu_time = benchmark.extra_info, options.device.type == "cuda" and not options.wall_only
    results["peak_bytes"], duration = measure.measure_peak_bytes_and_time(call, options.device)
    if not options.gpu_only:
        (benchmark.pedantic if duration > measure.SINGLE_ROUND_SECONDS else benchmark)(call)
        results["wall"] = benchmark.stats["median"]
    if gpu_time:
        results.update(
            measure.measure_gpu_time(call, options.device, call_count=5 if duration < 0.005 else 1)
        )
    if workload.bytes_moved:
        results["bytes_moved"] = workload.bytes_moved
        results["copy"] = measure.measure_copy(workload.bytes_moved, options.device, gpu_time)


class SuiteModule(pytest.Module):
    """A module with CASES and TARGETS, collected as if it defined `test_case`."""

    def collect(self):
        self.obj.test_case = test_case
        targets = [dataclasses.asdict(target) for target in self.obj.TARGETS]
        save_record(self.config, "suite", suite=self.path.stem, targets=targets)
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return SuiteModule.from_parent(parent, path=module_path)


def select_implementations(cases: list[Case], options) -> Iterator[tuple[Case, str]]:
    for case in cases:
        if options.device.type in case.device_types and re.search(options.match, case.label):
            yield case, OURS
            for name in case.baselines:
                if not (options.skip_baselines and re.search(options.skip_baselines, name)):
                    yield case, name


def pytest_generate_tests(metafunc):
    options = metafunc.config.option
    timing = {"min_time": measure.MIN_ROUND_SECONDS[options.device.type], "min_rounds": 3}
    if options.device.type == "cuda":
        timing["timer"] = measure.read_synchronized_clock
    parameters = [
        pytest.param(
            case, name, id=f"{case.label} | {name}", marks=pytest.mark.benchmark(group=case.label, **timing)
        )
        for case, name in select_implementations(metafunc.module.CASES, options)
    ]
    metafunc.parametrize("workload, implementation", parameters, indirect=["workload"], scope="module")


def describe_item(item: pytest.Function) -> dict[str, str]:
    case, implementation = item.callspec.params["workload"], item.callspec.params["implementation"]
    return dict(zip(records.KEY_FIELDS, (item.path.stem, case.operation, case.size, implementation)))


def has_target(item: pytest.Function) -> bool:
    case, device_type = item.callspec.params["workload"], item.config.option.device.type
    return any(
        target.operation == case.operation and case.size in target.sizes and target.device_type == device_type
        for target in item.module.TARGETS
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Drops the placeholders of suites without a selected case, and the results that --records has."""
    saved = records.read_records(Path(config.option.records)) if config.option.records else []
    saved_keys = {
        records.get_key(x) for x in saved if x["kind"] == "result" and x["run"] == config.option.run
    }
    if hasattr(config, "workerinput"):  # A restarted xdist worker must collect the same tests as the others.
        saved_keys = set()

    def is_selected(item: pytest.Function) -> bool:
        has_case = isinstance(item.callspec.params["workload"], Case)
        return has_case and records.get_key(describe_item(item)) not in saved_keys

    items[:] = [item for item in items if not isinstance(item.parent, SuiteModule) or is_selected(item)]
    if config.option.targets_first:
        items.sort(key=has_target, reverse=True)


def pytest_collection_finish(session):
    device = session.config.option.device
    if device.type == "cuda":
        from torch._inductor import config as inductor_config

        # A configuration that was tuned while other processes used the GPU would slow a compiled baseline.
        inductor_config.autotune_local_cache = False
        torch.cuda.set_device(device.index or 0)
    save_record(session.config, "environment", **measure.describe_environment(device))
    gc.freeze()


def describe_error(error: BaseException) -> dict[str, str]:
    """Returns the status "skipped" for a missing package, and "failed" for any other error."""
    if isinstance(error, pytest.skip.Exception):
        return {"status": "skipped", "reason": error.msg}
    if isinstance(error, ModuleNotFoundError) and not (error.name or "").startswith(("fmkernels", "bench")):
        return {"status": "skipped", "reason": f"{error.name} is not installed"}
    return {"status": "failed", "reason": f"{type(error).__name__}: {error}".splitlines()[0][:160]}


def pytest_exception_interact(node, call):
    if isinstance(node, SuiteModule):
        key = dict(zip(records.KEY_FIELDS, (node.path.stem, "import", "", OURS)))
        error = call.excinfo.value.__cause__ or call.excinfo.value
        save_record(node.config, "result", **key, **describe_error(error))


def pytest_runtest_setup(item):
    save_record(item.config, "result", **describe_item(item), status="started")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    test_report = yield
    if call.excinfo:
        outcome = describe_error(call.excinfo.value)
        save_record(item.config, "result", **describe_item(item), **outcome)
        if outcome["status"] == "skipped":
            test_report.outcome, test_report.longrepr = "skipped", (str(item.path), 0, outcome["reason"])
    elif call.when == "call":
        measurements = item.funcargs["benchmark"].extra_info
        save_record(item.config, "result", **describe_item(item), status="passed", **measurements)
    return test_report


def pytest_terminal_summary(terminalreporter, config):
    """Adds the speedups and targets to pytest-benchmark's tables."""
    if not config.option.records:
        for page in report.format_pages(config.stash.get(RECORDS, [])).values():
            terminalreporter.write_line(f"\n{page}")
