"""Each op on a manifold is one kernel, which gives the reference's values and gradients on every backend."""

import pytest
import torch
from torch.testing import assert_close

import fmkernels as fm
from fmkernels.ops import plan_cache
from fmkernels.ops.plan import Plan
from tests.manifolds.cases import CASES

NAMES = ["sphere", "torus", "quaternion", "matrix", "ball"]


@pytest.mark.parametrize("name", [*NAMES, "hypersphere"])
def test_training_ops_match_the_reference(backend, name):
    case, path = CASES[name], fm.GeodesicPath(CASES[name].manifold, path=fm.CosinePath().reversed())
    with fm.use_backend("reference"):
        (noise, data), t = case.sample_points(2, 3, 50), torch.rand(3)
    pred, mask = torch.randn(path.manifold.get_tangent_shape(data.shape)), torch.rand(3, 50) < 0.8

    def compute_results(dtype, reduction):
        inputs = [x.to(dtype).requires_grad_() for x in (pred, noise, data, t)]
        options = {"path": path, "mask": mask, "reduction": reduction, "penalty": "pseudo_huber"}
        results = fm.fused_flow_matching(*inputs, **options)
        return *results, *torch.autograd.grad(results[0].mean() + results[2].sum(), inputs)

    for reduction in ("mean", "sample"):
        with fm.use_backend("reference"):
            expected = compute_results(torch.float64, reduction)
        assert_close(
            compute_results(torch.float32, reduction), expected, check_dtype=False, rtol=1e-4, atol=1e-5
        )


def record_calls(method, calls):
    return lambda self, values: calls.append(self) or method(self, values)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_op_is_one_launch(fast_backend, monkeypatch, name, dtype):
    case, path = CASES[name], fm.GeodesicPath(CASES[name].manifold)
    (noise, data), t, launches = case.sample_points(2, 5, dtype=dtype), torch.rand(5), []
    pred = torch.randn(path.manifold.get_tangent_shape(data.shape), requires_grad=True)
    plan_cache.clear_plans()
    for method_name in ("_launch", "_launch_for_one_result"):
        monkeypatch.setattr(Plan, method_name, record_calls(getattr(Plan, method_name), launches))

    def count_launches(function, *args, **options):
        launches.clear()
        function(*args, **options)
        return len(launches)

    assert count_launches(fm.sample_path, noise, data, t, path=path) == 1
    assert count_launches(fm.flow_matching_loss, pred, noise, data, t, path=path) == 1
    assert count_launches(fm.flow_matching_loss, noise, noise, data, t, path=path, prediction="data") == 1
    assert count_launches(fm.convert, data, noise, t, source="data", to="velocity", path=path) == 1
    assert count_launches(path.manifold.distance, noise[:, None], data) == 1
    for prediction, output in {"velocity": pred, "data": data}.items():
        options = {"path": path, "prediction": prediction, "guidance": 2.0, "uncond_kwargs": {"c": 0}}
        short, long = [
            count_launches(fm.sample, lambda x, t, c=1, output=output: output, noise, steps=steps, **options)
            for steps in (2, 5)
        ]
        assert long - short == 3


@pytest.mark.parametrize("name", [*NAMES, "hyperball"])
@pytest.mark.parametrize("method", ["euler", "midpoint"])
def test_solve_matches_the_reference_backend(backend, name, method):
    case, path = CASES[name], fm.GeodesicPath(CASES[name].manifold)
    with fm.use_backend("reference"):
        noise, data = case.sample_points(2, 20)
    options = {"times": [0.1, 0.5], "method": method, "path": path, "prediction": "data"}
    actual = fm.sample(lambda x, t: data, noise, **options)
    with fm.use_backend("reference"):
        assert case.compute_error(actual, fm.sample(lambda x, t: data, noise.double(), **options)) < 5e-6
