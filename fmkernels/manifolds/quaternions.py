"""Quaternion arithmetic. A quaternion is [4, ...] components (w, x, y, z), and a vector is [3, ...]."""

import torch
from torch import Tensor

from fmkernels.manifolds.numerics import compute_smooth_sqrt


def to_components(x: Tensor) -> Tensor:
    """[..., D] as a contiguous [D, ...], over which torch's elementwise loops vectorize."""
    return torch.stack(x.unbind(-1))


def from_components(components: Tensor) -> Tensor:
    return torch.stack(components.unbind(), -1)


def compute_dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(0)


def normalize(components: Tensor) -> Tensor:
    return components / compute_dot(components, components).sqrt()


def compute_cross(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.cross(a, b, dim=0)


def multiply_by_vector(q: Tensor, v: Tensor) -> Tensor:
    """The Hamilton product q (0, v)."""
    return torch.cat([-compute_dot(q[1:], v)[None], q[0] * v + compute_cross(q[1:], v)])


def compute_relative_vector(q: Tensor, p: Tensor) -> Tensor:
    """The vector part of the Hamilton product conjugate(q) p."""
    return q[0] * p[1:] - p[0] * q[1:] - compute_cross(q[1:], p[1:])


def apply_rotation_vector(q: Tensor, rotation_vector: Tensor) -> Tensor:
    """q Exp(rotation_vector), normalized."""
    angle = compute_smooth_sqrt(compute_dot(rotation_vector, rotation_vector))
    half_angle = angle / 2
    return normalize(
        half_angle.cos() * q + multiply_by_vector(q, (half_angle.sin() / angle) * rotation_vector)
    )


def compute_rotation_vector(q: Tensor, p: Tensor) -> Tensor:
    """Log(conjugate(q) p), with an angle in [0, pi]. It does not depend on the norms of `q` and `p`."""
    cosine = compute_dot(q, p)
    sign = 1 - 2 * (cosine < 0).to(q.dtype)  # p and -p are one rotation. Take the one that is nearer to q.
    vector = compute_relative_vector(q, sign * p - q)  # The subtraction is exact for a small angle.
    sine = compute_smooth_sqrt(compute_dot(vector, vector))
    return (2 * torch.atan2(sine, sign * cosine) / sine) * vector


def to_matrix(q: Tensor) -> Tensor:
    """The rotation matrices [..., 3, 3] of unit quaternions."""
    w, x, y, z = q.unbind()
    half_entries = [
        *(0.5 - y * y - z * z, x * y - w * z, x * z + w * y),
        *(x * y + w * z, 0.5 - x * x - z * z, y * z - w * x),
        *(x * z - w * y, y * z + w * x, 0.5 - x * x - y * y),
    ]
    return (2 * from_components(torch.stack(half_entries))).unflatten(-1, (3, 3))


def _multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    """The product of [4, 4, ...] matrices. A matmul would lose precision under autocast or TF32."""
    return (a[:, :, None] * b[None]).sum(1)


def from_matrix(matrix: Tensor, squaring_count: int = 0) -> Tensor:
    """The unit quaternion of the rotation nearest to each [..., 3, 3] matrix, by power iteration.

    It is the dominant eigenvector of a symmetric 4 x 4 matrix, which is 4 q q^T for a rotation. The error is
    of order e^2 for a matrix at a distance e from a rotation, and each of `squaring_count` squares it.
    """
    entries = to_components(matrix.flatten(-2))
    xx, xy, xz, yx, yy, yz, zx, zy, zz = entries.unbind()
    scale = (compute_dot(entries, entries) / 3).sqrt()  # 1 for a rotation.
    rows = [
        *(scale + xx + yy + zz, zy - yz, xz - zx, yx - xy),
        *(zy - yz, scale + xx - yy - zz, xy + yx, xz + zx),
        *(xz - zx, xy + yx, scale - xx + yy - zz, yz + zy),
        *(yx - xy, xz + zx, yz + zy, scale - xx - yy + zz),
    ]
    outer = (torch.stack(rows) / (4 * scale)).unflatten(0, (4, 4))
    for index in range(squaring_count):
        outer = _multiply_matrices(outer, outer)
        if index % 4 == 3:  # The dominant eigenvalue is at least 1/4 of the trace, so this avoids underflow.
            outer = outer / (outer[0, 0] + outer[1, 1] + outer[2, 2] + outer[3, 3])
    # Start from the column with the largest diagonal entry, which is never small, even at an angle of pi.
    column, largest = outer[0], outer[0, 0]
    for index in range(1, 4):
        column = torch.where(outer[index, index] > largest, outer[index], column)
        largest = torch.maximum(largest, outer[index, index]).detach()
    return normalize(compute_dot(outer, column[:, None]))
