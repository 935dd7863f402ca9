"""The manual's code and the docstrings' examples run, and the API page is complete."""

import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import fmkernels as fm
from scripts import generate_api_page

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [module.name for module in pkgutil.walk_packages(fm.__path__, "fmkernels.")]


def find_code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture
def single_rank_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def get_predefined_names(page):
    if page.name == "README.md":
        scale = torch.ones((), requires_grad=True)
        return {"torch": torch, "data": torch.randn(4, 3, 32, 32), "model": lambda x, t: scale * x}
    if page.name == "migration.md":
        scheduler = pytest.importorskip("diffusers").FlowMatchEulerDiscreteScheduler()
        return {"pipe": SimpleNamespace(scheduler=scheduler)}
    return {}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page)], ids=lambda page: page.name
)
def test_each_code_block_runs(page, single_rank_group):
    names = get_predefined_names(page)
    for number, block in enumerate(find_code_blocks(page), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), names)


def test_each_link_target_exists():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_docstring_examples():
    pytest.importorskip("diffusers")
    modules = [importlib.import_module(name) for name in MODULES if "triton" not in name]
    results = [doctest.testmod(module, extraglobs={"torch": torch, "fm": fm}) for module in modules]
    assert sum(result.attempted for result in results) > 50
    assert not any(result.failed for result in results)


def test_api_page_is_current():
    assert generate_api_page.PAGE.read_text() == generate_api_page.render_page(), (
        "run scripts/generate_api_page.py"
    )


@pytest.mark.parametrize(("name", "public"), [*generate_api_page.list_public_objects()])
def test_each_public_docstring_has_an_example_and_describes_each_parameter(name, public):
    assert ">>>" in public.__doc__
    if name != "LazyNoise":  # Only `lazy_noise` constructs it.
        arguments = public.__doc__.partition("Args:")[2]
        assert [
            x for x in inspect.signature(public).parameters if not re.search(rf"\b{x}\b", arguments)
        ] == []
        assert inspect.isclass(public) or re.search(r"^ *(Returns|Yields):\n +\S", public.__doc__, re.M)


def test_api_page_lists_the_methods_of_paths():
    page = generate_api_page.render_page()
    assert [page.count(f"`.{name}(") for name in ("reversed", "blurred", "schedule")] == [1, 1, 1]
