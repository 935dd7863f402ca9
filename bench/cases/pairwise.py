"""Semi-discrete pairing and matrix-free Sinkhorn, against dense float32 matrices and flash-sinkhorn."""

import functools

import torch

import fmkernels as fm
from bench.harness import OURS, Case, Target, Workload

PAIR, FIT, SINKHORN = "SemiDiscreteCoupling.pair", "SemiDiscreteCoupling.fit", "10 Sinkhorn iterations"
DENSE, FLASH_TF32, FLASH_FP32 = "dense fp32", "flash-sinkhorn, TF32", "flash-sinkhorn, fp32"
PLAN, POT = "sinkhorn_plan", "POT, float64"
SINKHORN_REG, SINKHORN_ITERATIONS = 5.0, 10


def build_pair(batch_size, point_count, dimension, device):
    """The time does not depend on the potentials, so they are loaded instead of fitted."""
    noise, data = (torch.randn(size, dimension, device=device) for size in (batch_size, point_count))
    coupling, potentials = fm.SemiDiscreteCoupling(data), torch.randn(point_count, device=device)
    coupling.set_extra_state(coupling.get_extra_state() | {"offsets": potentials, "is_fitted": True})
    squared_distance_potentials = 2 * potentials + data.square().sum(1)
    expected = torch.addmm(potentials.double(), noise[:100].double(), data.double().T).argmax(1)

    def pair_with_flash_sinkhorn():
        from flash_sinkhorn import c_transform_fwd

        return c_transform_fwd(noise, data, squared_distance_potentials)[1]

    def check_result(name, index):
        assert (index[:100] != expected).sum() <= (3 if name == FLASH_TF32 else 0)

    implementations = {
        OURS: lambda: coupling.pair(noise),
        DENSE: lambda: torch.addmm(potentials, noise, data.T).argmax(1),
        FLASH_TF32: pair_with_flash_sinkhorn,
    }
    return Workload(implementations, check_result)


def estimate_chi_squared(index, point_count):
    counts = index.bincount(minlength=point_count).double()
    return point_count * (counts * (counts - 1)).sum() / (len(index) * (len(index) - 1)) - 1


def fit_dense(data):
    """Momentum ascent on a stored softmax with a decaying temperature. Returns a pairing function."""
    data, point_count = data - data.mean(0), len(data)
    temperature, potentials = data.square().sum(1).mean().sqrt().item(), data.new_zeros(point_count)

    def pair(noise):
        return torch.cat([torch.addmm(potentials, chunk, data.T).argmax(1) for chunk in noise.split(4096)])

    while (
        estimate_chi_squared(pair(data.new_empty(30 * point_count, data.shape[1]).normal_()), point_count)
        > 0.05
    ):
        velocity, iterates = 0, [potentials]
        for _ in range(30):
            noise = data.new_empty(2 * point_count, data.shape[1]).normal_()
            scores = torch.addmm(iterates[-1], noise, data.T, beta=1 / temperature, alpha=1 / temperature)
            masses = scores.sub_(scores.amax(1, keepdim=True)).clamp_(min=-60).softmax(1).mean(0)
            velocity = 0.7 * velocity + temperature * (1 - masses * point_count).clamp_(min=-3)
            iterates.append(iterates[-1] + velocity)
        potentials, temperature = torch.stack(iterates[-15:]).mean(0), temperature / 2
    return pair


def build_fit(device):
    from sklearn.datasets import load_digits

    data = torch.tensor(load_digits().data, dtype=torch.float32, device=device)

    def check_result(_, pair):
        assert estimate_chi_squared(pair(torch.randn(30_000, 64, device=device)), len(data)) < 0.06

    implementations = {
        OURS: lambda: fm.SemiDiscreteCoupling(data).fit(progress=False),
        DENSE: lambda: fit_dense(data),
    }
    return Workload(implementations, check_result)


def build_sinkhorn(batch_size, dimension, device):
    """flash-sinkhorn only computes the potentials. The other two also draw the pairs."""
    noise, data = torch.randn(2, batch_size, dimension, device=device)

    def pair_with_dense_matrix():
        scores, column_potential = (noise * (2 / SINKHORN_REG)) @ data.T, 0
        for _ in range(SINKHORN_ITERATIONS):
            row_potential = -(scores + column_potential).logsumexp(1, keepdim=True)
            column_potential = -(scores + row_potential).logsumexp(0)
        return torch.multinomial((scores + row_potential).T.softmax(1), 1)[:, 0]

    def solve_with_flash_sinkhorn(allow_tf32):
        from flash_sinkhorn import SamplesLoss

        options = {"eps": SINKHORN_REG, "n_iters": SINKHORN_ITERATIONS, "allow_tf32": allow_tf32}
        return SamplesLoss(backend="alternating", use_epsilon_scaling=False, potentials=True, **options)(
            noise, data
        )

    def check_result(name, result):
        if name in (FLASH_TF32, FLASH_FP32):
            assert all(potential.isfinite().all() for potential in result)
        else:  # The entropic plan between two standard normals has a correlation of 0.35 at this reg.
            assert abs((noise[result] * data).mean() - 0.35) < 0.04 + 16 / batch_size

    implementations = {
        OURS: lambda: fm.sinkhorn_pairs(noise, data, reg=SINKHORN_REG, iterations=SINKHORN_ITERATIONS),
        DENSE: pair_with_dense_matrix,
        FLASH_TF32: functools.partial(solve_with_flash_sinkhorn, True),
        FLASH_FP32: functools.partial(solve_with_flash_sinkhorn, False),
    }
    return Workload(implementations, check_result)


def build_plan(batch_size, dimension, device):
    import ot

    noise, data = torch.randn(2, batch_size, dimension, device=device)
    weights = noise.new_full((batch_size,), 1 / batch_size, dtype=torch.float64)

    def solve_with_pot():
        """POT bounds the norm of a marginal's absolute error. This threshold allows 1e-4 in each entry."""
        cost = torch.cdist(noise.double(), data.double()).square_()
        return ot.sinkhorn(weights, weights, cost, SINKHORN_REG, stopThr=1e-4 / batch_size**0.5)

    def check_result(_, plan):
        assert abs((plan.float() @ data * noise).sum() / dimension - 0.35) < 0.04 + 16 / batch_size

    implementations = {OURS: lambda: fm.sinkhorn_plan(noise, data, reg=SINKHORN_REG), POT: solve_with_pot}
    return Workload(implementations, check_result)


def make_case(operation, build, sizes, baselines, device_type):
    label = " x ".join(f"{size:,}" for size in sizes)
    return Case(operation, label, baselines, functools.partial(build, *sizes), [device_type])


CPU_PAIR = make_case(PAIR, build_pair, (4096, 100_000, 32), [DENSE], "cpu")
GPU_PAIR = make_case(PAIR, build_pair, (4096, 1_000_000, 32), [DENSE, FLASH_TF32], "cuda")
GPU_SINKHORN = make_case(SINKHORN, build_sinkhorn, (65_536, 64), [FLASH_FP32, FLASH_TF32], "cuda")
DIGITS_FIT = Case(FIT, "digits, 1,797 x 64", [DENSE], build_fit)
CASES = [
    CPU_PAIR,
    make_case(PAIR, build_pair, (256, 20_000, 300), [DENSE], "cpu"),
    make_case(PAIR, build_pair, (64, 5000, 3072), [DENSE], "cpu"),
    GPU_PAIR,
    make_case(PAIR, build_pair, (256, 50_000, 3072), [DENSE], "cuda"),
    make_case(SINKHORN, build_sinkhorn, (4096, 64), [DENSE], "cpu"),
    make_case(SINKHORN, build_sinkhorn, (256, 64), [DENSE], "cpu"),
    *(make_case(PLAN, build_plan, (size, 64), [POT], "cpu") for size in (256, 1024)),
    GPU_SINKHORN,
    DIGITS_FIT,
]
TARGETS = [
    Target(PAIR, [CPU_PAIR.size], [DENSE], 2),
    Target(FIT, [DIGITS_FIT.size], [DENSE], 1),
    Target(PAIR, [GPU_PAIR.size], [DENSE], 5, "cuda"),
    Target(PAIR, [GPU_PAIR.size], [FLASH_TF32], 1, "cuda"),
    Target(SINKHORN, [GPU_SINKHORN.size], [FLASH_FP32], 1, "cuda"),
]
