"""Each manifold and representation, with helpers that make pairs of points at a chosen distance."""

from typing import NamedTuple

import torch

import fmkernels as fm
from fmkernels.reference.geodesics import compute_metric_scale, to_rotation_matrix


class ManifoldCase(NamedTuple):
    manifold: fm.manifolds.Manifold
    point_shape: tuple[int, ...]

    def sample_points(self, *batch_shape, dtype=torch.float32):
        shape = (*batch_shape, *self.point_shape)
        if not isinstance(self.manifold, fm.manifolds.PoincareBall):
            return self.manifold.sample_uniform(shape, dtype=dtype)
        directions = torch.nn.functional.normalize(torch.randn(shape, dtype=torch.float64), dim=-1)
        return (0.8 * self.manifold.curvature**-0.5 * torch.rand(*batch_shape, 1) * directions).to(dtype)

    def sample_pair(self, count, distance):
        """float64 points x and y, and the tangent vector of length `distance` from x to y."""
        x = self.sample_points(count, dtype=torch.float64)
        u = self.manifold.project_tangent(x, torch.randn(self.manifold.get_tangent_shape(x.shape)).double())
        u = distance * u / (compute_metric_scale(self.manifold, x) * u.norm(dim=-1, keepdim=True))
        return x, self.manifold.exp(x, u), u

    def compute_error(self, actual, expected):
        """The largest difference, which ignores a quaternion's sign and a whole period."""
        actual, expected = actual.double(), expected.double()
        if isinstance(self.manifold, fm.manifolds.FlatTorus):
            period = self.manifold.period
            return ((actual - expected + period / 2) % period - period / 2).abs().max().item()
        if isinstance(self.manifold, fm.manifolds.SO3) and self.point_shape == (4,):
            actual, expected = to_rotation_matrix(actual), to_rotation_matrix(expected)
        return (actual - expected).abs().max().item()


CASES = {
    "circle": ManifoldCase(fm.manifolds.Sphere(), (2,)),
    "sphere": ManifoldCase(fm.manifolds.Sphere(), (3,)),
    "hypersphere": ManifoldCase(fm.manifolds.Sphere(), (20,)),
    "torus": ManifoldCase(fm.manifolds.FlatTorus(period=7.0), (2,)),
    "quaternion": ManifoldCase(fm.manifolds.SO3(), (4,)),
    "matrix": ManifoldCase(fm.manifolds.SO3(), (3, 3)),
    "ball": ManifoldCase(fm.manifolds.PoincareBall(0.7), (3,)),
    "hyperball": ManifoldCase(fm.manifolds.PoincareBall(2.0), (18,)),
}
BALL_NAMES = ["ball", "hyperball"]
CURVED_CASES = {name: case for name, case in CASES.items() if name not in ["torus", *BALL_NAMES]}
