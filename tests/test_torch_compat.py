"""Each private torch API still does what fmkernels needs, and none is used outside _torch_compat.py."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from fmkernels import _torch_compat as compat

PRIVATE_API = re.compile(
    r"\b(torch(\.\w+)*|forward_ad)\._(?!_)|from torch\S* import _|\._version\b|\._dynamo"
)


def test_no_other_module_uses_a_private_api():
    files = set(Path(compat.__file__).parent.rglob("*.py")) - {Path(compat.__file__)}
    assert [file for file in files if PRIVATE_API.search(file.read_text())] == []


def evaluate_inside(transform, probe):
    results = []
    transform(lambda x: results.append(probe(x)) or x + 1)(torch.ones(2))
    return results[0]


def test_mode_queries():
    for context, query in [
        (FlopCounterMode(display=False), compat.get_dispatch_mode_count),
        (forward_ad.dual_level(), compat.is_forward_ad_active),
        (forward_ad.dual_level(), compat.is_transform_active),
        (torch.autograd.graph.save_on_cpu(), compat.has_saved_tensors_hooks),
    ]:
        assert not query()
        with context:
            assert query()


def test_transform_queries():
    for transform, query in [
        (torch.vmap, compat.is_functorch_active),
        (torch.vmap, compat.is_transform_active),
        (make_fx, compat.is_tracing),
    ]:
        assert not query() and evaluate_inside(transform, lambda _, query=query: query())
    with FlopCounterMode(display=False):
        assert not compat.is_tracing()


def test_tensor_queries():
    plain, fake = torch.ones(2), FakeTensorMode().from_tensor(torch.ones(2))
    assert compat.is_fake(fake) and not compat.is_fake(plain)
    assert type(fake) in compat.TRACING_TENSOR_TYPES
    assert compat.has_storage(plain) and not evaluate_inside(torch.vmap, compat.has_storage)
    assert evaluate_inside(torch.vmap, lambda x: [compat.unwrap_functorch(x).shape]) == [(2,)]
    assert compat.is_zero_tensor(torch._efficientzerotensor(2)) and not compat.is_zero_tensor(plain)
    assert compat.get_version(plain) + 1 == compat.get_version(plain.add_(1))


def test_tensor_guard_checks_all_metadata():
    x = torch.ones(4, 4)
    guard = compat.make_tensor_guard(x)
    assert guard(torch.zeros(4, 4))
    others = [x[:2], x.T, x.half(), x.to("meta"), x.clone().requires_grad_(), x._neg_view(), 1.0, None]
    assert not any(map(guard, others))
    assert not evaluate_inside(torch.vmap, lambda _: guard(x))


def test_allocator():
    result = compat.get_allocator(torch.device("cpu"))((2, 3), (1, 2), torch.float16)
    assert (result.shape, result.stride(), result.dtype) == ((2, 3), (1, 2), torch.float16)


def test_constant_function_is_not_traced():
    @compat.mark_constant
    def count_files():
        return len([*Path(__file__).parent.glob(Path(__file__).name)])

    assert torch.compile(lambda x: x + count_files(), fullgraph=True, backend="eager")(torch.ones(1)) == 2


def test_parallel_for_is_exported():
    assert compat.find_parallel_for()


def test_dirichlet_follows_its_generator():
    first, second = (
        compat.sample_dirichlet(torch.ones(3), torch.Generator().manual_seed(1)) for _ in range(2)
    )
    assert torch.equal(first, second) and first.sum().item() == pytest.approx(1)


def test_cpu_flash_attention_returns_the_log_sum_exp():
    query, key, value = torch.randn(3, 1, 1, 5, 4)
    expected = (
        F.scaled_dot_product_attention(query, key, value, scale=0.5),
        (0.5 * query @ key.mT).logsumexp(-1),
    )
    assert_close(compat.run_cpu_flash_attention(query, key, value, 0.5), expected)


def test_transform_names_are_listed_outermost_first():
    names = [compat.get_transform_names()]

    def record_names(x):
        names.append(compat.get_transform_names())
        return x

    torch.func.jvp(torch.func.vmap(record_names), (torch.ones(1),), (torch.ones(1),))
    assert names == [(), ("Jvp", "Vmap")]
