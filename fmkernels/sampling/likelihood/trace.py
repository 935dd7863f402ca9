"""The divergence of a model: the trace of its Jacobian, exactly or by Hutchinson's estimator."""

import itertools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fmkernels.model import Model, ModelCall, to_batch_times
from fmkernels.model.call import validate_kwargs
from fmkernels.model.writes import copy_tensor
from fmkernels.ops import validation
from fmkernels.ops.tracing import can_read_values

MAX_DEFAULT_EXACT_SIZE = 64
"""Above this many elements per sample, the caller must choose between the exact trace and an estimate."""

_MAX_EXHAUSTIVE_BATCH_SIZE = 32
_DEPENDENCE_THRESHOLD = 1e-6
_EXACT_FACTORS = [(-1) ** index * 2.0 ** (index // 2) for index in range(_MAX_EXHAUSTIVE_BATCH_SIZE)]


def check_points(x: Tensor) -> None:
    """Checks that `x` is a floating-point tensor with a batch dimension."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor; got {validation.describe_type(x)}")
    validation.check_batch("x", x)


def draw_probes(
    x: Tensor, exact: bool | None, probes: int | None, generator: torch.Generator | None
) -> Tensor | None:
    """Returns [probes, *x.shape] Rademacher vectors for Hutchinson's estimator; None for the exact trace."""
    validation.check_generator(generator)
    if exact is not None and not isinstance(exact, bool):
        raise TypeError(f"exact must be True, False or None; got {validation.describe_type(exact)}")
    if probes is not None:
        validation.check_count("probes", probes, 1)
        if exact:
            raise ValueError("probes selects Hutchinson's estimator, so it conflicts with exact=True")
    elif exact is None and (sample_size := math.prod(x.shape[1:])) > MAX_DEFAULT_EXACT_SIZE:
        raise ValueError(
            f"x has {sample_size} elements per sample, and the exact divergence takes one backward pass for "
            "each. Pass exact=True to compute it, or probes=n for Hutchinson's estimate from n passes."
        )
    elif exact is not False:
        return None
    device = x.device if generator is None else generator.device
    bits = torch.randint(2, (probes or 1, *x.shape), generator=generator, device=device, dtype=torch.int8)
    return (2 * bits - 1).to(x.device)


def copy_inference_tensors(model_kwargs: Mapping[str, object] | None) -> dict[str, object]:
    """Returns `model_kwargs` with a copy of each inference tensor, which autograd could not save."""
    return {
        key: copy_tensor(value, value.dtype) if isinstance(value, Tensor) and value.is_inference() else value
        for key, value in validate_kwargs("model_kwargs", model_kwargs).items()
    }


def _compute_vjp(output: Tensor, x: Tensor, cotangent: Tensor, create_graph: bool = False) -> Tensor:
    return torch.autograd.grad(
        output, x, cotangent, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )[0]


def _is_vjp_scaled_per_sample(output: Tensor, x: Tensor, cotangent: Tensor, permutation: Tensor) -> bool:
    """Whether giving each sample's cotangent its own factor gives exactly that factor to its gradient.

    The factors are signed powers of two, which round nothing. So True shows that the samples are independent.
    False may also come from a nondeterministic backward pass, from underflow, or from NaN.
    """
    factors = output.new_tensor(_EXACT_FACTORS)[permutation]
    expected = _compute_vjp(output, x, cotangent) * factors
    return torch.equal(_compute_vjp(output, x, cotangent * factors), expected)


def _check_independent_samples(output: Tensor, x: Tensor) -> None:
    """Raises if backpropagating from a subset of the batch gives a gradient to a sample outside it.

    Each bit of a pseudorandom permutation of the batch splits it in two. All bits together separate every
    pair of samples. In a large batch one bit is used, which separates about half of all pairs. Each bit takes
    two backward passes, so a test of two passes in all comes first, unless 16-bit rounding could hide a leak.
    """
    batch_size = len(x)
    if batch_size < 2 or not x.numel() or not can_read_values(x, allow_synchronization=True):
        return
    options: dict = {"generator": torch.Generator(x.device).manual_seed(0), "device": x.device}
    permutation = torch.randperm(batch_size, **options).view(-1, *[1] * (x.ndim - 1))
    # A random cotangent of rank 1 is orthogonal to no block of the Jacobian, and takes few random numbers.
    rows, columns = (torch.rand(shape, **options) for shape in (permutation.shape, x.shape[1:]))
    cotangent = ((rows + 1) * columns).to(output.dtype)
    bit_count = (batch_size - 1).bit_length() if batch_size <= _MAX_EXHAUSTIVE_BATCH_SIZE else 1
    is_16_bit = min(x.itemsize, output.itemsize) < 4 or torch.is_autocast_enabled(x.device.type)
    if bit_count > 1 and not is_16_bit and _is_vjp_scaled_per_sample(output, x, cotangent, permutation):
        return
    for bit in range(bit_count):
        is_bit_set = (permutation & (1 << bit)).bool()
        for is_outside in (is_bit_set, ~is_bit_set):
            gradient = _compute_vjp(output, x, cotangent.masked_fill(is_outside, 0))
            leaked = gradient * is_outside
            if leaked.any() and _get_largest_finite(leaked) > _DEPENDENCE_THRESHOLD * _get_largest_finite(
                gradient
            ):
                raise ValueError(
                    "model's output for one sample depends on other samples in the batch, so it has no "
                    "per-sample divergence. For BatchNorm, call model.eval()."
                )


def _get_largest_finite(tensor: Tensor) -> float:
    return tensor.nan_to_num(0, 0, 0).abs().max().item()


def _compute_trace(output: Tensor, x: Tensor, probes: Tensor | None, create_graph: bool) -> Tensor:
    """Returns the [B] traces of d output / d x: exact if `probes` is None, else the mean of z^T J z."""
    shape, dtype = x.shape, torch.promote_types(x.dtype, torch.float32)
    trace = x.new_zeros(shape[0], dtype=dtype)
    if probes is not None:
        for probe in probes:
            cotangent = probe.to(output.dtype)
            products = _compute_vjp(output, x, cotangent, create_graph) * cotangent
            trace = trace + products.reshape(shape[0], math.prod(shape[1:])).sum(1, dtype=dtype)
        return trace / len(probes)
    for element in itertools.product([slice(None)], *map(range, shape[1:])):
        cotangent = torch.zeros_like(output)
        cotangent[element].fill_(1)
        trace = trace + _compute_vjp(output, x, cotangent, create_graph)[element]
    return trace


def compute_output_and_divergence(
    call: ModelCall,
    x: Tensor,
    t: Tensor | float,
    probes: Tensor | None,
    differentiable: bool,
    check_independence: bool,
) -> tuple[Tensor, Tensor]:
    """Returns `call(x, t)` and its [B] divergences, which are in fp32 or better."""
    with torch.inference_mode(False), torch.enable_grad():
        if differentiable and x.requires_grad:
            x = x.view_as(x)  # A separate node, in case the model also reads x through a closure.
        else:
            x = (x.clone() if x.is_inference() else x.detach()).requires_grad_()
        output = call(x, t)
        if not output.requires_grad:
            # An output with no graph has zero divergence only if it does not depend on x.
            output = output.clone()
            if not torch.equal(output, call(2 * x.detach() + 1, t)):
                raise ValueError("model's output depends on x but has no gradient; remove no_grad or detach")
            return output, x.new_zeros(len(x), dtype=torch.promote_types(x.dtype, torch.float32))
        if check_independence:
            _check_independent_samples(output, x)
        trace = _compute_trace(output, x, probes, differentiable)
    return output if differentiable else output.detach(), trace


def divergence(
    model: Model,
    x: Tensor,
    t: Tensor | float,
    *,
    model_kwargs: Mapping[str, object] | None = None,
    exact: bool | None = None,
    probes: int | None = None,
    generator: torch.Generator | None = None,
    differentiable: bool = False,
) -> Tensor:
    """Computes the trace of the Jacobian of `model(x, t)` with respect to x, for each sample.

    Args:
        model: Maps x [B, ...] and t [B] to a tensor with the shape of x.
        x: [B, ...] points.
        t: A time in [0, 1], or a tensor of times aligned from the left.
        model_kwargs: Keyword arguments for `model`.
        exact: True computes the exact trace, with one backward pass per element of a sample. That is the
            default for up to 64 elements. False is the same as `probes=1`.
        probes: Selects Hutchinson's unbiased estimator, the mean of z^T J z over this many Rademacher
            vectors z. It takes one backward pass per vector.
        generator: The source of the Rademacher vectors.
        differentiable: Whether to record the result for autograd.

    Returns:
        [B] divergences in fp32, or in float64 if x is float64.

    Raises:
        ValueError: If a sample has more than 64 elements and neither `exact` nor `probes` is given; if the
            output depends on x but has no gradient; or if the exact trace is requested and one sample's
            output depends on another sample, as with BatchNorm in training mode.

    >>> fm.divergence(lambda x, t: x * x, torch.tensor([[1.0, 2.0]]), 0.5)
    tensor([6.])
    """
    check_points(x)
    call, t = ModelCall(model, x, copy_inference_tensors(model_kwargs)), to_batch_times("t", t, x)
    validation.check_alignment("t", t.shape, "x", x.shape)
    validation.check_time_range("t", t)
    t = t.to(x.device).expand(len(x), *t.shape[1:])
    vectors = draw_probes(x, exact, probes, generator)
    # Each sample has its own probes, so the estimator is unbiased even if the samples interact.
    return compute_output_and_divergence(call, x, t, vectors, differentiable, vectors is None)[1]
