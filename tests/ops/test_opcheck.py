"""torch.library.opcheck on every registered op: its schema, fake results, autograd and dynamic shapes."""

import pytest
import torch

import fmkernels as fm
from fmkernels.formula.serialization import serialize
from fmkernels.ops.library import registered_ops
from fmkernels.ops.registered import pack_operands
from fmkernels.paths.spec import PathSpec
from fmkernels.training.loss_options import LossSpec
from fmkernels.training.loss_programs import build_fused_program


def make_leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def make_program_arguments():
    """Stored results and a sum, from lazy noise, a number, and fields of several layouts and dtypes."""
    data, pred = make_leaf(3, 4, 5, dtype=torch.bfloat16), torch.randn(3, 5, 4).mT.requires_grad_()
    operands = {"data": data, "noise": fm.lazy_noise(data), "t": torch.rand(3).requires_grad_()}
    operands |= {"pred": pred, "weight": make_leaf(3, 4), "denominator": 60}
    program = build_fused_program(PathSpec("linear"), "velocity", LossSpec(has_weight=True), None)
    return serialize(program), *pack_operands(operands), None


def make_mixture_arguments(requires_grad):
    x, data = torch.randn(3, 2, dtype=torch.float64), torch.randn(5, 2)
    alpha, variance = 0.2 + torch.rand(2, 3, 1, dtype=torch.float64)
    return [tensor.clone().requires_grad_(requires_grad) for tensor in (x, data, alpha, variance)]


def make_token_arguments(requires_grad):
    logits = torch.randn(2, 3, 5, requires_grad=requires_grad)
    return logits, torch.randint(5, (2, 3)), torch.randint(5, (2, 3)), torch.rand(2, 3) < 0.7


def make_token_backward_arguments():
    tensors = make_token_arguments(requires_grad=False)
    losses, statistics = torch.ops.fmkernels.token_losses(*tensors, False, False)
    return *tensors, statistics, torch.randn_like(losses), False


def make_attention_inputs():
    return [make_leaf(1, 2, length, 4) for length in (3, 5, 5)]


def make_tangent_arguments():
    inputs = make_attention_inputs()
    output = torch.nn.functional.scaled_dot_product_attention(*inputs).detach()
    return *inputs, None, *make_attention_inputs(), None, output, False, 0.5


# For each op, a function that returns its arguments. A new op needs a line here.
CASES = {
    "run": make_program_arguments,
    "fused": make_program_arguments,
    "noise": lambda: (torch.tensor(7), [3, 5], None),
    "pairwise_reduce": lambda: (
        [torch.randn(3, 2), torch.randn(5, 2), torch.randn(5), *[None] * 5],
        "mean",
        None,
    ),
    "mixture_posterior": lambda: (*make_mixture_arguments(True), 1e-5, False),
    "mixture_posterior_backward": lambda: (
        *make_mixture_arguments(False),
        *[torch.randn(3, size, dtype=torch.float64) for size in (2, 1)],
    ),
    "posterior": lambda: (make_leaf(3, 2), make_leaf(5, 2), "highest"),
    "posterior_backward": lambda: (torch.randn(3, 2), torch.randn(5, 2), torch.randn(3, 2), torch.randn(3)),
    "generalized_kl": lambda: (*make_token_arguments(True), False),
    "generalized_kl_backward": make_token_backward_arguments,
    "redraw_tokens": lambda: (
        torch.randint(5, (2, 3)),
        1.5 * torch.rand(2, 3, dtype=torch.float64),
        *torch.randn(2, 2, 3, 5),
        *(None, 2.0, 0.8, False, False),
    ),
    "token_losses": lambda: (*make_token_arguments(True), False, True),
    "token_losses_backward": lambda: (*make_token_backward_arguments(), False),
    "linear_token_losses": lambda: (
        *(make_leaf(3, 2), make_leaf(5, 2), make_leaf(5), torch.randint(5, (3,)), torch.randint(5, (3,))),
        *(torch.rand(3) < 0.7, torch.rand(3), [True] * 3, torch.float32, False, True),
    ),
    "draw_tokens": lambda: (*CASES["redraw_tokens"]()[:6], False, 0.8, 3, 0.9, 1, "margin", False),
    "attention_output": lambda: (*make_attention_inputs(), None, True, None, False),
    "attention_tangent": make_tangent_arguments,
    "ot_permutation": lambda: (*torch.randn(2, 6, 2), torch.arange(6) % 2, 2),
    "ot_permutation_of_factors": lambda: (
        *([points] for points in torch.randn(2, 6, 2)),
        *([torch.rand(6, 2) < 0.7], "FlatTorus", [1.0], [torch.randn(6)], torch.arange(6) % 2, None, 0.5),
    ),
    "assign": lambda: (torch.randn(2, 4, 4),),
}


def test_each_op_has_a_case():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fmkernels::")]
    assert {name.removeprefix("fmkernels::") for name in names} == set(registered_ops) == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_opcheck(name):
    torch.library.opcheck(registered_ops[name], CASES[name]())
