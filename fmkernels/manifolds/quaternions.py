"""Formulas on quaternions, whose components are (w, x, y, z), and on row-major rotation matrices."""

from fmkernels.formula import Expr, less, maximum, sqrt
from fmkernels.manifolds.vectors import Vector

type SymmetricMatrix = list[Vector]


def split_quaternion(q: Vector) -> tuple[Expr, Vector]:
    """Returns the real part and the vector part."""
    return q.components[0], Vector(q.components[1:])


def split_rows(matrix: Vector) -> list[Vector]:
    return [Vector(matrix.components[start : start + 3]) for start in (0, 3, 6)]


def multiply_by_vector(q: Vector, v: Vector) -> Vector:
    """Returns the Hamilton product q (0, v)."""
    real, imaginary = split_quaternion(q)
    return Vector([-imaginary.dot(v), *(imaginary.cross(v) + v * real)])


def compute_relative_rotation(q: Vector, p: Vector) -> tuple[Expr, Vector]:
    """Returns the real and vector parts of conjugate(q) p, with the sign that makes the first positive."""
    cosine = q.dot(p)
    sign = 1 - 2 * less(cosine, 0)
    # conjugate(q) q has no vector part, and subtracting q first is exact for a small angle.
    (q_real, q_vector), (real, vector) = split_quaternion(q), split_quaternion(p * sign - q)
    return sign * cosine, vector.cross(q_vector) + vector * q_real - q_vector * real


def to_matrix(q: Vector) -> Vector:
    """Returns the rotation matrix of a quaternion of any norm."""
    w, x, y, z = q
    _, sx, sy, sz = q * (2 / q.dot(q))
    return Vector(
        [
            *(1 - (sy * y + sz * z), sx * y - sz * w, sx * z + sy * w),
            *(sx * y + sz * w, 1 - (sx * x + sz * z), sy * z - sx * w),
            *(sx * z - sy * w, sy * z + sx * w, 1 - (sx * x + sy * y)),
        ]
    )


def _square_with_unit_trace(rows: SymmetricMatrix) -> SymmetricMatrix:
    """Dividing by the trace keeps the dominant eigenvalue between 1/4 and 1."""
    products = {(i, j): rows[i].dot(rows[j]) for i in range(4) for j in range(i, 4)}
    scale = 1 / Vector(products[i, i] for i in range(4)).sum()
    return [Vector(products[min(i, j), max(i, j)] for j in range(4)) * scale for i in range(4)]


def from_matrix(matrix: Vector, squaring_count: int = 0) -> Vector:
    """Returns a quaternion, not normalized, of the rotation nearest to `matrix`, by power iteration.

    It is the dominant eigenvector of a symmetric 4 x 4 matrix, which is 4 q q^T for a rotation. The error is
    of order e^2 for a matrix at a distance e from a rotation, and each of `squaring_count` squares it.
    """
    xx, xy, xz, yx, yy, yz, zx, zy, zz = matrix
    scale = sqrt(matrix.dot(matrix) * (1 / 3))  # It is 1 for a rotation.
    rows = [
        Vector([(scale + xx) + (yy + zz), zy - yz, xz - zx, yx - xy]),
        Vector([zy - yz, (scale + xx) - (yy + zz), xy + yx, xz + zx]),
        Vector([xz - zx, xy + yx, (scale - xx) + (yy - zz), yz + zy]),
        Vector([yx - xy, xz + zx, yz + zy, (scale - xx) - (yy - zz)]),
    ]
    for _ in range(squaring_count):
        rows = _square_with_unit_trace(rows)
    # The iteration starts from the row with the largest diagonal entry, which is never small, even at pi.
    start, largest = rows[0], rows[0].components[0]
    for index, row in enumerate(rows[1:], 1):
        start = row.select(less(largest, row.components[index]), start)
        largest = maximum(largest, row.components[index])
    return Vector(row.dot(start) for row in rows)
