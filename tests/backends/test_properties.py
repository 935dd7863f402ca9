"""Values and gradients against float64, over random shapes, strides and dtypes."""

import math
import os

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fmkernels as fm
from fmkernels import formula
from fmkernels.ops import run
from tests.helpers.accuracy import assert_accurate, to_float64
from tests.helpers.layouts import coefficients, fields, shapes

EXAMPLES = int(os.environ.get("FMKERNELS_EXAMPLES", "30"))
PATHS = st.sampled_from(
    [fm.LinearPath(), fm.LinearPath().reversed(), fm.LinearPath(0.1), fm.LinearPath(0.1).reversed()]
)


def run_examples(backend, check):
    is_triton = backend == "triton"

    @settings(max_examples=EXAMPLES // 3 if is_triton else EXAMPLES)
    @given(
        st.data(),
        shapes(1200 if is_triton and os.environ.get("TRITON_INTERPRET") else 40_000),
        st.integers(0, 2**31),
    )
    def run_example(data, shape, seed):
        torch.manual_seed(seed)
        check(data.draw, shape)

    run_example()


def assert_meets_contract(name, *args, **options):
    """The op's results, and its gradients under a random grad_output, meet the precision contract."""

    def call(op, convert):
        positional, keywords = [convert(x) for x in args], {key: convert(x) for key, x in options.items()}
        results = op(*positional, **keywords)
        requires_grad_inputs = [
            x for x in (*positional, *keywords.values()) if getattr(x, "requires_grad", False)
        ]
        return [results] if isinstance(results, torch.Tensor) else list(results), requires_grad_inputs

    evaluations = [call(getattr(fm, name), lambda x: x), call(getattr(fm.reference, name), lambda x: x)]
    evaluations.append(call(getattr(fm.reference, name), to_float64))
    for actual, plain, exact in zip(*(results for results, _ in evaluations), strict=True):
        assert_accurate(actual, plain, exact)

    grad_outputs = [torch.randn_like(result) for result in evaluations[0][0]]
    gradients = []
    for results, requires_grad_inputs in evaluations:
        total = sum((result * grad_output).sum() for result, grad_output in zip(results, grad_outputs))
        if not requires_grad_inputs:
            return
        gradients.append(
            torch.autograd.grad(total + 0 * sum(x.sum() for x in requires_grad_inputs), requires_grad_inputs)
        )
    for actual, plain, exact in zip(*gradients):
        if actual.shape == args[0].shape and actual.numel() > 64:
            assert_accurate(actual, plain, exact)
        else:  # A short sum of terms of both signs: its error scales with the terms, not with the sum.
            tolerance = (
                math.prod(args[0].shape) ** 0.5 * 1e-5 + 2 * torch.finfo(actual.dtype).eps * exact.abs().max()
            )
            assert (actual.double() - exact).abs().max() <= tolerance


def draw_requires_grad(draw, tensor):
    return tensor.detach().requires_grad_(draw(st.booleans()))


def test_points_on_the_path(backend):
    def check(draw, shape):
        data = draw_requires_grad(draw, draw(fields(shape)))
        noise = fm.lazy_noise(data) if draw(st.booleans()) else draw_requires_grad(draw, draw(fields(shape)))
        t = draw_requires_grad(draw, draw(coefficients(shape)))
        assert_meets_contract(
            draw(st.sampled_from(["interpolate", "sample_path"])), noise, data, t, path=draw(PATHS)
        )

    run_examples(backend, check)


def test_losses(backend):
    def check(draw, shape):
        pred, data = (
            draw(fields(shape)).detach().requires_grad_(),
            draw_requires_grad(draw, draw(fields(shape))),
        )
        noise = fm.lazy_noise(data) if draw(st.booleans()) else draw(fields(shape))
        options = {"reduction": draw(st.sampled_from(["mean", "sum", "sample", "none"])), "path": draw(PATHS)}
        if draw(st.booleans()):
            options["weight"] = draw_requires_grad(draw, draw(coefficients(shape)))
        if draw(st.booleans()):
            options["mask"] = draw(coefficients(shape, boolean=True))
        name = draw(st.sampled_from(["flow_matching_loss", "fused_flow_matching"]))
        assert_meets_contract(name, pred, noise, data, draw(coefficients(shape)), **options)

    run_examples(backend, check)


def test_euler_step(backend):
    def check(draw, shape):
        x, velocity, uncond = (draw_requires_grad(draw, draw(fields(shape))) for _ in range(3))
        dt, guidance = (
            draw_requires_grad(draw, draw(coefficients(shape))) if draw(st.booleans()) else 0.3
            for _ in range(2)
        )
        assert_meets_contract("euler_step", x, velocity, dt)
        assert_meets_contract("euler_step", x, velocity, dt, uncond=uncond, guidance=guidance)

    run_examples(backend, check)


def test_out_is_written_only_at_its_own_elements(backend):
    def check(draw, shape):
        x, velocity, out = draw(fields(shape)), draw(fields(shape)), draw(fields(shape, may_expand=False))
        expected = fm.euler_step(x, velocity, 0.25, dtype=out.dtype)
        out.fill_(torch.nan)
        assert fm.euler_step(x, velocity, 0.25, out=out) is out
        assert torch.equal(out, expected)
        storage = out.as_strided((out.untyped_storage().nbytes() // out.itemsize,), (1,), 0)
        assert (~storage.isnan()).sum() == out.numel()

    run_examples(backend, check)


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a * a - b * 0.5,
    lambda a, b: a / (abs(b) + 1),
    lambda a, b: formula.sqrt(a * a + 1) - b,
    lambda a, b: formula.hypot(a, abs(b) + 0.5),
    lambda a, b: formula.minimum(a, b + 0.123),
    lambda a, b: formula.where(formula.less(formula.field("x"), 0), b) + a,
]


def test_any_formula_and_its_gradient(backend):
    """Compares the lowering and the symbolic derivative with torch's autograd in float64."""

    def check(draw, shape):
        x = formula.field("x")
        exprs = [x, formula.field("y"), formula.coefficient("k"), formula.coefficient("number")]
        for _ in range(draw(st.integers(1, 5))):
            exprs.append(
                draw(st.sampled_from(OPERATIONS))(draw(st.sampled_from(exprs)), draw(st.sampled_from(exprs)))
            )
        program = formula.program(formula.store(exprs[-1], x), formula.store(exprs[-2], x), checked=exprs[:4])
        operands = {
            "x": draw(fields(shape)),
            "y": draw(fields(shape)).float(),
            "k": draw(coefficients(shape)),
        }
        operands = {**operands, "y": operands["y"].detach().requires_grad_(), "number": 0.7}
        float64_operands = {name: to_float64(value) for name, value in operands.items()}
        actual = list(run(program, operands))
        with fm.use_backend("reference"):
            exact = list(run(program, float64_operands))
        for results, y in ((actual, operands["y"]), (exact, float64_operands["y"])):
            results += torch.autograd.grad((results[0] + 2 * results[1] + y).sum(), y)
        for value, expected in zip(actual, exact):
            torch.testing.assert_close(
                value.double(), expected, rtol=0, atol=1e-5 * (1 + expected.abs().max().item())
            )

    run_examples(backend, check)
