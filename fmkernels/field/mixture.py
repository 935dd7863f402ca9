"""The posterior of a Gaussian mixture in chunks of rows, in differentiable float64 torch ops.

The logit of data point j for row i is -|x_i - alpha_i data_j|^2 / (2 variance_i). Throughout, `x` is [B, D],
`data` is [N, D], and `alpha` and `variance` are [B, 1].

Expanding the square turns the logits into a matmul, whose terms cancel unless the points are centered.
`center` is [D], shared by all rows, or [B, D], which is D times slower but cannot cancel.
"""

from torch import Tensor

from fmkernels.field.chunked import ChunkedFunction

CHUNK_ELEMENTS = 2**20
_MATMUL_ROWS = 64


def _multiply_rows(rows: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies [B, K] by one matrix [K, M] or a matrix per row [B, K, M]."""
    return rows @ matrices if matrices.ndim == 2 else (rows[:, None] @ matrices)[:, 0]


def _center(x: Tensor, data: Tensor, alpha: Tensor, center: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the centered x, the centered data and its squared norms."""
    data = data - center[..., None, :]
    return x - alpha * center, data, data.square().sum(-1)


def _compute_logits(
    x: Tensor, data: Tensor, squared_norms: Tensor, alpha: Tensor, variance: Tensor
) -> Tensor:
    """Returns the logits plus |x|^2 / (2 variance), for centered points."""
    products = _multiply_rows(x * (alpha / variance), data.mT)
    return products.addcmul(alpha.square() / (-2 * variance), squared_norms)


def _compute_centered_posterior(
    x: Tensor, data: Tensor, squared_norms: Tensor, alpha: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    logits = _compute_logits(x, data, squared_norms, alpha, variance)
    max_logit = logits.detach().amax(1, keepdim=True)
    weights = logits.sub_(max_logit).exp_()
    total = weights.sum(1, keepdim=True)
    log_sum_exp = max_logit + total.log() - x.square().sum(1, keepdim=True) / (2 * variance)
    return _multiply_rows(weights, data) / total, log_sum_exp


def _compute_row_centered_posterior(
    x: Tensor, data: Tensor, center: Tensor, alpha: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    return _compute_centered_posterior(*_center(x, data, alpha, center), alpha, variance)


def _compute_chunk_gradients(
    x: Tensor,
    data: Tensor,
    alpha: Tensor,
    variance: Tensor,
    center: Tensor,
    grad_mean: Tensor,
    grad_log_sum_exp: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, centered, squared_norms = _center(x, data, alpha, center)
    logits = _compute_logits(x, centered, squared_norms, alpha, variance)
    weights, grad_weights = logits.softmax(1), _multiply_rows(grad_mean, centered.mT)
    grad_logits = weights * (grad_weights + grad_log_sum_exp - (weights * grad_weights).sum(1, keepdim=True))
    scaled = grad_logits / variance
    first_moment = _multiply_rows(scaled, centered)
    second_moment = (scaled * squared_norms).sum(1, keepdim=True)

    grad_x = alpha * first_moment - grad_log_sum_exp / variance * x
    grad_alpha = (x * first_moment - center * grad_x).sum(1, keepdim=True) - alpha * second_moment
    grad_variance = grad_log_sum_exp * x.square().sum(1, keepdim=True) / (2 * variance.square())
    grad_variance -= (scaled * logits).sum(1, keepdim=True)
    grad_norms = (scaled * alpha.square()).sum_to_size(centered.shape[:-1])[..., None]
    grad_data = weights.mT @ grad_mean + scaled.mT @ (alpha * x)
    grad_data -= (grad_norms * centered).sum_to_size(data.shape)
    return grad_x, grad_data, grad_alpha, grad_variance


def _get_chunk_rows(data: Tensor, center: Tensor) -> int:
    point_count, dimension = data.shape
    if center.ndim == 2:
        return max(CHUNK_ELEMENTS // (point_count * max(dimension // 4, 1)), 1)
    # With fewer rows, the matmuls are limited by reading the data.
    return max(CHUNK_ELEMENTS // point_count, min(dimension // 2, _MATMUL_ROWS), 1)


def compute_posterior(
    x: Tensor,
    data: Tensor,
    alpha: Tensor,
    variance: Tensor,
    center: Tensor,
    precomputed: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the softmax mean of the data [B, D] and the log-sum-exp of the logits [B, 1].

    With `precomputed` values of the two, the chunks are evaluated only for derivatives.
    """
    is_per_row = center.ndim == 2
    function = ChunkedFunction(
        _compute_row_centered_posterior if is_per_row else _compute_centered_posterior,
        (True, False, is_per_row, True, True),
        (True, True),
        _get_chunk_rows(data, center),
        None if precomputed is None else lambda *_: (precomputed[0] - center, precomputed[1].clone()),
    )
    inputs = (x, data.to(x.dtype), center) if is_per_row else _center(x, data, alpha, center)
    mean, log_sum_exp = function(*inputs, alpha, variance)
    return mean + center, log_sum_exp


def compute_gradients(
    x: Tensor, data: Tensor, alpha: Tensor, variance: Tensor, center: Tensor, *grad_outputs: Tensor
) -> tuple[Tensor, ...]:
    """Computes the four gradients without autograd, which is disabled inside a registered op."""
    # Each chunk centers the data again, which D rows amortize.
    chunk_rows = max(_get_chunk_rows(data, center), data.shape[1] if center.ndim == 1 else 1)
    batched_inputs = (True, False, True, True, center.ndim == 2, True, True)
    function = ChunkedFunction(
        _compute_chunk_gradients, batched_inputs, (True, False, True, True), chunk_rows
    )
    return function.evaluate(x, data, alpha, variance, center, *grad_outputs)
