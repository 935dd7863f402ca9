"""Point clouds that are hard to pair exactly or quickly, shared by the benchmarks and the tests."""

import torch


def make_difficult_point_clouds(
    size: int, dimension: int, seed: int = 0
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Returns named float32 (noise, data) pairs of shape [size, dimension]."""
    generator = torch.Generator().manual_seed(seed)

    def draw_normal(rows: int = size, columns: int = dimension) -> torch.Tensor:
        return torch.randn(rows, columns, generator=generator)

    def resample(points: torch.Tensor) -> torch.Tensor:
        return points[torch.randint(len(points), (size,), generator=generator)]

    def draw_with_outliers(scale: float) -> torch.Tensor:
        points = draw_normal()
        points[1:4] *= scale
        return points

    cluster_centers, direction, base_points = (
        1000 * draw_normal(8)[torch.arange(size) % 8],
        draw_normal(1),
        draw_normal(),
    )
    return {
        "gaussian": (draw_normal(), draw_normal()),
        "translated": (draw_normal() + 1e4, draw_normal() + 1e4),
        "distant": (draw_normal(), draw_normal() + 1e4),
        "scaled": (draw_normal(), 1e-4 * draw_normal()),
        "anisotropic": (draw_normal(), draw_normal() * torch.logspace(3, -3, dimension)),
        "clustered": (draw_normal(), resample(10 * draw_normal(8)) + 0.01 * draw_normal()),
        "shared clusters": (
            cluster_centers + 0.01 * draw_normal(),
            cluster_centers.flip(0) + 0.01 * draw_normal(),
        ),
        "uneven clusters": (
            resample(cluster_centers[:8]) + draw_normal(),
            resample(cluster_centers[:8]) + draw_normal(),
        ),
        "heavy-tailed": (draw_normal(), draw_normal() / draw_normal(columns=1)),
        "both heavy-tailed": (draw_normal() / draw_normal(columns=1), draw_normal() / draw_normal(columns=1)),
        "outliers": (draw_with_outliers(1e6), draw_with_outliers(1e8)),
        "duplicates": (draw_normal(), resample(draw_normal(10))),
        "duplicate noise": (resample(draw_normal(10)), draw_normal()),
        "lattice": (draw_normal().round(), draw_normal().round()),
        "both duplicates": (resample(draw_normal(size // 8 + 1)), resample(draw_normal(size // 8 + 1))),
        "half zeros": (
            draw_normal() * (draw_normal(columns=1) > 0),
            draw_normal() * (draw_normal(columns=1) > 0),
        ),
        "collinear": (draw_normal(columns=1) * direction, draw_normal(columns=1) * direction),
        "nearly identical": (base_points, base_points.flip(0) + 1e-5 * draw_normal()),
        "all equal": (torch.ones(size, dimension), torch.ones(size, dimension)),
    }
