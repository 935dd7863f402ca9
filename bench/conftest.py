import re

from bench.harness import OURS, load_suite


def pytest_addoption(parser):
    parser.addoption("--suite", required=True)
    parser.addoption("--device", default="cpu")
    parser.addoption("--match", default="")


def pytest_generate_tests(metafunc):
    cases = load_suite(metafunc.config.getoption("suite")).CASES
    entries = {
        f"{case.job} | {case.size} | {contender}": (case, contender)
        for case in cases
        if re.search(metafunc.config.getoption("match"), f"{case.job} | {case.size}")
        for contender in [OURS, *case.peers]
    }
    metafunc.parametrize("case, contender", entries.values(), ids=entries)
