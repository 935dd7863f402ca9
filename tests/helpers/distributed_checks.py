"""The checks that two gloo processes run. test_distributed.py starts them under torchrun."""

import contextlib
import copy
import datetime
import functools
import os
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fmkernels as fm
from fmkernels.backends.sharding import to_full_tensor
from tests.helpers import model_callers

CHECKS = {}


def register_check(function):
    CHECKS[function.__name__] = function
    return function


def create_mesh():
    return init_device_mesh("cpu", (2,))


def assert_gradients_match_one_process(wrap, disable_gradient_sync):
    """Two micro-batches on each rank, whose masks select different numbers of tokens, once zero."""
    network = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    (noise, data), t = torch.randn(2, 8, 5, 3), torch.rand(8)
    mask = torch.arange(5) < torch.tensor([5, 4, 1, 2, 0, 0, 3, 1])[:, None]

    def compute_loss(model, rows, **options):
        tensors = noise[rows], data[rows], t[rows]
        return fm.flow_matching_loss(model(fm.interpolate(*tensors)), *tensors, mask=mask[rows], **options)

    expected = torch.autograd.grad(compute_loss(network, slice(None)), list(network.parameters()))
    model, local_rows = wrap(copy.deepcopy(network)), torch.arange(8).chunk(2)[dist.get_rank()]
    count = mask[local_rows].sum() * data.shape[-1]
    dist.all_reduce(count)
    for rows, is_last in zip(local_rows.chunk(2), (False, True)):
        with contextlib.nullcontext() if is_last else disable_gradient_sync(model):
            compute_loss(model, rows, denominator=count / dist.get_world_size()).backward()
    assert_close([to_full_tensor(parameter.grad) for parameter in model.parameters()], list(expected))


@register_check
def ddp():
    assert_gradients_match_one_process(DistributedDataParallel, lambda model: model.no_sync())


@register_check
def fsdp2():
    @contextlib.contextmanager
    def disable_gradient_sync(model):
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    assert_gradients_match_one_process(
        lambda network: fully_shard(network, mesh=create_mesh()), disable_gradient_sync
    )


@register_check
def ranks_draw_different_noise():
    generator = torch.Generator().manual_seed(1234 + dist.get_rank())
    noise = fm.lazy_noise(torch.empty(1, 10_000), generator=generator).tensor()
    assert torch.corrcoef(fm.gather_batch(noise))[0, 1].abs() < 0.04
    assert not torch.equal(*fm.gather_batch(fm.sample_time(4, generator=generator)).chunk(2))


@register_check
def pairs_across_uneven_batches():
    (noise, data), labels = torch.randn(2, 40, 3), torch.randint(3, (40,))
    for sizes in ([20, 20], [27, 13], [0, 40]):
        local_rows = torch.arange(40).split(sizes)[dist.get_rank()]
        for groups in (None, labels):
            index = fm.ot_permutation(
                noise[local_rows],
                data[local_rows],
                groups=None if groups is None else groups[local_rows],
                process_group=dist.group.WORLD,
            )
            assert_close(
                fm.gather_batch(noise[local_rows])[index],
                noise[fm.ot_permutation(noise, data, groups=groups)][local_rows],
            )


@register_check
def pairs_across_ranks_with_conditions_manifolds_and_masks():
    manifold = {"rotations": fm.manifolds.SO3(), "positions": fm.manifolds.Euclidean()}
    tensors = manifold["rotations"].sample_uniform((4, 40, 3, 4)), torch.randn(40, 2), torch.rand(40, 3) < 0.8

    def pair(rows, **options):
        points, conditions, mask = tensors[0][:, rows], tensors[1][rows], tensors[2][rows]
        noise, data = (dict(zip(manifold, factors)) for factors in points.chunk(2))
        options |= {"conditions": (conditions, mask), "eligible_fraction": 0.2, "manifold": manifold}
        return fm.ot_permutation(noise, data, mask=mask, **options)

    local_rows, expected = torch.arange(40).split([27, 13])[dist.get_rank()], pair(...)
    assert not torch.equal(expected, torch.arange(40))
    assert torch.equal(pair(local_rows, process_group=dist.group.WORLD), expected[local_rows])


@register_check
def invalid_input_on_one_rank_raises_on_both():
    rank = dist.get_rank()
    for points, message in [
        (torch.ones(4, 2 + rank), "matching arguments"),
        (torch.ones(4, 2) / rank, "finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            fm.ot_permutation(points, points, process_group=dist.group.WORLD)
    points = torch.ones(4, 2)
    for error, message, overrides in [
        (ValueError, "same shape", {"data": points[:3]}),
        (TypeError, "noise must be a tensor", {"noise": None}),
        (ValueError, "chunk must be at least", {"chunk": 0}),
        (ValueError, "matching arguments", {"chunk": 2}),
        (ValueError, "matching arguments", {"conditions": points}),
        (ValueError, "conditions must have one row", {"conditions": points[:3]}),
        (ValueError, "matching arguments", {"groups": torch.arange(4)}),
    ]:
        arguments = {"noise": points, "data": points} | (overrides if rank else {})
        with pytest.raises(error, match=message):
            fm.ot_permutation(**arguments, process_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="batch dimension"):
        fm.gather_batch(points[0, 0] if rank else points)


@register_check
def ranks_with_different_solvers_agree_on_ties():
    noise, data = torch.randn(64, 3), torch.randn(4, 3).repeat(16, 1)
    local_rows = torch.arange(64).chunk(2)[dist.get_rank()]
    with fm.use_backend(["cpu", "reference"][dist.get_rank()]):
        assert not torch.equal(*fm.gather_batch(fm.ot_permutation(noise, data)).chunk(2))
        index = fm.ot_permutation(noise[local_rows], data[local_rows], process_group=dist.group.WORLD)
        assert torch.equal(fm.gather_batch(index).sort().values, torch.arange(64))
        noise, data = (distribute_tensor(x, create_mesh(), [Shard(0)]) for x in (noise, data))
        for index in (fm.ot_permutation(noise, data), fm.assign(data @ noise.T)):
            assert torch.equal(*fm.gather_batch(index).chunk(2))


@register_check
def ranks_share_a_semidiscrete_fit():
    data = torch.randn(30, 4)
    torch.manual_seed(dist.get_rank())
    coupling = fm.SemiDiscreteCoupling(data, projection_dim=3).fit(
        process_group=dist.group.WORLD, progress=False
    )
    assert torch.equal(*fm.gather_batch(coupling.potentials).chunk(2))
    frequencies = coupling.pair(torch.randn(30_000, 4)).bincount(minlength=30) / 30_000
    assert 30 * frequencies.square().sum() - 1 < 0.05
    with pytest.raises(ValueError, match="same data"):
        fm.SemiDiscreteCoupling(data + dist.get_rank()).fit(process_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="threshold"):
        coupling.fit(threshold=dist.get_rank(), process_group=dist.group.WORLD)
    sharded = distribute_tensor(data, create_mesh(), [Shard(0)])
    assert torch.equal(*fm.gather_batch(fm.sinkhorn_pairs(sharded, sharded, reg=9.0)).chunk(2))


@register_check
def dtensor_mean():
    residuals = DTensor.from_local(torch.full((2,), 1.0 + 2 * dist.get_rank()), create_mesh(), [Shard(0)])
    assert to_full_tensor(fm.regression_loss(residuals, torch.zeros_like(residuals))) == 5


OPS = {
    "interpolate": lambda a, b, c, t: fm.interpolate(a, b, t, path=fm.CosinePath()),
    "lazy noise": lambda a, b, c, t: fm.sample_path(fm.lazy_noise(a, seed=3), a, t)[1],
    "loss": lambda a, b, c, t: fm.flow_matching_loss(a, b, c, t, mask=c > 0, weighting="cosmap"),
    "per sample": lambda a, b, c, t: fm.regression_loss(a, b, mask=t > 0.3, weight=t, reduction="sample"),
    "adaptive": lambda a, b, c, t: fm.regression_loss(a, b, weighting="adaptive", penalty="huber"),
    "convert": lambda a, b, c, t: fm.convert(a, b, t, source="velocity", to="data"),
    "step": lambda a, b, c, t: fm.euler_step(a, b, t, uncond=c, guidance=3.0),
    "sde step": lambda a, b, c, t: fm.sde_step(a, b, t / 2, 0.9, eta=0.5, x_next=c)[1],
    "sample": lambda a, b, c, t: fm.sample(
        lambda x, t: x * b, a, steps=3, method="unipc", differentiable=True
    ),
    "adaptive solver": lambda a, b, c, t: fm.sample(lambda x, t: -x, a, method="dopri5", differentiable=True),
    "field": lambda a, b, c, t: fm.marginal_velocity(a, b, t / 2) * fm.marginal_log_prob(a, b, t / 2).mean(),
    "pairing": lambda a, b, c, t: to_full_tensor(a)[fm.ot_permutation(a, b)],
    "plan": lambda a, b, c, t: to_full_tensor(a).sum() * fm.sinkhorn_plan(a, b, reg=9.0),
}


@register_check
def dtensor_values_and_gradients():
    tensors, t, mesh = torch.randn(3, 5, 6), torch.rand(5), create_mesh()
    for name, op in OPS.items():
        first = tensors[0].clone().requires_grad_()
        expected = op(first, *tensors[1:], t)
        expected = expected, torch.autograd.grad(expected.square().sum(), first)[0]
        for placement in (Shard(0), Shard(1), Replicate()):
            a, b, c = (distribute_tensor(x, mesh, [placement]) for x in tensors)
            for times in (t, distribute_tensor(t, mesh, [Shard(0)])):
                actual = to_full_tensor(op(a.requires_grad_(), b, c, times))
                actual = actual, to_full_tensor(torch.autograd.grad(actual.square().sum(), a)[0])
                assert_close(actual, expected, rtol=1e-4, atol=1e-4, msg=f"{name}, {placement}")


@register_check
def dtensor_partial_sums():
    halves = DTensor.from_local(torch.tensor([0.5, 1.5]), create_mesh(), [Partial()])
    assert to_full_tensor(fm.regression_loss(halves, torch.zeros(2))) == 5


@register_check
def replicas_agree_on_lazy_noise():
    torch.manual_seed(dist.get_rank())
    data = distribute_tensor(torch.zeros(1, 4), create_mesh(), [Replicate()])
    assert torch.equal(*fm.gather_batch(fm.interpolate(fm.lazy_noise(data), data, 0.0).to_local()))


@register_check
def replicas_agree_on_nested_lazy_noise():
    torch.manual_seed(dist.get_rank())
    data = distribute_tensor(torch.zeros(1, 4), create_mesh(), [Replicate()])
    assert torch.equal(
        *fm.gather_batch(fm.interpolate(fm.lazy_noise(fm.lazy_noise(data)), data, 0.0).to_local())
    )


def shard_block_and_root(network):
    mesh = create_mesh()
    fully_shard(network.block, mesh=mesh)
    return fully_shard(network, mesh=mesh)


def assert_function_matches_plain_network(name, wrap):
    """Each rank has its own inputs. A loss's gradient is the mean of the ranks' gradients."""
    plain, network, rank = model_callers.Network(), model_callers.Network(), dist.get_rank()
    expected = model_callers.evaluate_function(name, plain, plain, model_callers.make_inputs(rank))
    for gradient in expected[1]:
        dist.all_reduce(gradient.div_(2))
    model = wrap(network)
    for _ in range(2):  # The second step fails if the first left the wrapper in a wrong state.
        result, gradients = model_callers.evaluate_function(
            name, model, network, model_callers.make_inputs(rank)
        )
        assert_close((result, [*map(to_full_tensor, gradients)]), expected)


def check_fused_head(wrap):
    """The loss reads the head outside the model's forward pass, and rank 1 has no masked token."""

    def compute_gradients(model, network, rank):
        x = model_callers.make_inputs(rank)
        x_t = x.tokens.masked_fill(x.tokens == 0, 4 * (1 - rank))
        options = {"mask_token": 4, "head": network.head}
        fm.discrete.masked_cross_entropy(model(x_t % 4), x.tokens, x_t, x.t, **options).backward()
        return [to_full_tensor(parameter.grad) for parameter in network.parameters()]

    plain = model_callers.Network()
    plain.head = torch.nn.Linear(4, 4)
    network = copy.deepcopy(plain)
    actual = compute_gradients(wrap(network), network, dist.get_rank())
    assert_close(actual, [gradient / 2 for gradient in compute_gradients(plain, plain, 0)])


@register_check
def check_discrete_head_under_ddp_and_fsdp2():
    def shard_head_and_root(network):
        fully_shard(network.head, mesh=create_mesh())
        return fully_shard(network, mesh=create_mesh())

    check_fused_head(DistributedDataParallel)
    check_fused_head(shard_head_and_root)
    check_fused_head(functools.partial(fully_shard, mesh=create_mesh()))
    with pytest.raises(ValueError, match="head's weight is sharded"):
        check_fused_head(functools.partial(fully_shard, mesh=create_mesh(), reshard_after_forward=True))


@register_check
def check_dopri5_under_fsdp2():
    """The inputs differ in scale, so each rank alone would choose another number of steps."""
    plain, sharded = model_callers.Network(), shard_block_and_root(model_callers.Network())
    x = model_callers.make_inputs().noise[:1, :1] * 30 ** dist.get_rank()
    for solve in (functools.partial(fm.sample, method="dopri5"), fm.log_likelihood):
        assert_close(solve(sharded, x), solve(plain, x), rtol=1e-3, atol=1e-3)


class ScaledDropout(torch.nn.Dropout):
    """Autograd saves its buffer, which DDP overwrites in each forward pass."""

    def __init__(self):
        super().__init__(0.5)
        self.register_buffer("scale", torch.full((model_callers.HIDDEN_WIDTH,), 2.0))

    def forward(self, x):
        return super().forward(x) * self.scale


@register_check
def mean_flow_with_dropout_and_any_batch_size():
    """The ranks draw different times, and the expected number of JVPs is not an integer."""
    for wrap in (DistributedDataParallel, shard_block_and_root):
        plain, network = model_callers.Network(), model_callers.Network()
        plain.block.append(ScaledDropout())
        network.block.append(ScaledDropout())
        wrapped = wrap(network)
        for step, batch_size in enumerate([1, 1, 1, 2, 3, 6]):
            for model in (plain, wrapped):
                torch.manual_seed(2 * step + dist.get_rank())
                fm.MeanFlow().compute_loss(model, torch.randn(batch_size, 3, model_callers.WIDTH)).backward()
        for expected, actual in zip(plain.parameters(), network.parameters()):
            dist.all_reduce(expected.grad.div_(2))
            assert_close(to_full_tensor(actual.grad), expected.grad)


for function_name in model_callers.FUNCTIONS:
    for label, wrapper in [("DDP", DistributedDataParallel), ("FSDP2", shard_block_and_root)]:
        CHECKS[f"{function_name} under {label}"] = functools.partial(
            assert_function_matches_plain_network, function_name, wrapper
        )


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    for name in sys.argv[1:] or CHECKS:
        torch.manual_seed(0)
        try:
            CHECKS[name]()
        except Exception:
            print(f"{name} failed: {traceback.format_exc()}", file=sys.stderr)
        else:
            print(f"{name} passed on rank {dist.get_rank()}\n", end="", flush=True)
    dist.barrier()
    os._exit(0)  # Device meshes keep gloo's threads alive, and those can abort a normal exit.
