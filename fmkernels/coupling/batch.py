"""The validated arguments of an exact pairing."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from fmkernels.coupling import validation
from fmkernels.coupling.conditions import Conditions, validate_conditions
from fmkernels.manifolds import Euclidean, Manifold
from fmkernels.model.structure import State, Structure
from fmkernels.ops.validation import check_count, describe_type
from fmkernels.paths.masking import to_mask_tensor

type Manifolds = Manifold | tuple[Manifold, ...] | list[Manifold] | dict[str, Manifold] | None

_EUCLIDEAN = Euclidean()


@dataclasses.dataclass
class Factor:
    """One tensor of the state. The cost of a pair is the sum of its factors' costs.

    Attributes:
        subscript: The tensor's key in error messages, such as "['rotations']". It is empty for a lone tensor.
        mask: Whether each point of `data` counts. It has the batch's size, and broadcasts with the points'
            other batch dimensions. None selects every point.
    """

    subscript: str
    manifold: Manifold
    noise: Tensor
    data: Tensor
    mask: Tensor | None

    @property
    def is_point_cloud(self) -> bool:
        """Whether the cost is the plain squared distance between flattened samples."""
        return self.mask is None and type(self.manifold) is Euclidean


@dataclasses.dataclass
class PairingBatch:
    """Everything that decides a pairing. Every tensor has one row for each sample."""

    factors: list[Factor]
    conditions: list[Tensor]
    groups: Tensor | None
    chunk: int | None
    eligible_fraction: float

    @property
    def first_data(self) -> Tensor:
        """The first factor's data, which gives the batch size and the device."""
        return self.factors[0].data

    def list_tensors(self) -> list[Tensor | None]:
        factor_tensors = [x for factor in self.factors for x in (factor.noise, factor.data, factor.mask)]
        return [*factor_tensors, self.groups, *self.conditions]

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "PairingBatch":
        def map_optional(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else function(tensor)

        factors = [
            Factor(x.subscript, x.manifold, function(x.noise), function(x.data), map_optional(x.mask))
            for x in self.factors
        ]
        conditions = [function(condition) for condition in self.conditions]
        return PairingBatch(
            factors, conditions, map_optional(self.groups), self.chunk, self.eligible_fraction
        )


def make_pairing_batch(
    noise: State,
    data: State,
    groups: Tensor | None,
    conditions: Conditions,
    eligible_fraction: float,
    manifold: Manifolds,
    mask: State,
    chunk: int | None,
) -> PairingBatch:
    """Checks types and shapes. Checking the size limit here would constrain a symbolic batch size."""
    structure = Structure(data, "data")
    is_product = isinstance(manifold, (tuple, list, dict)) and not structure.is_tensor
    factors = [
        _make_factor(*arguments)
        for arguments in zip(
            structure.get_leaf_names(""),
            structure.flatten("manifold", manifold) if is_product else [manifold] * len(structure.keys),
            structure.flatten("noise", noise),
            structure.flatten("data", data),
            structure.broadcast("mask", mask),
        )
    ]
    first = factors[0]
    for factor in factors[1:]:
        if (factor.data.shape[0], factor.data.device) != (first.data.shape[0], first.data.device):
            raise ValueError(
                f"data{factor.subscript} must have the batch size and device of data{first.subscript}; got "
                f"{factor.data.shape[0]} on {factor.data.device} and "
                f"{first.data.shape[0]} on {first.data.device}"
            )
    if chunk is not None:
        check_count("chunk", chunk, 1)
    if groups is not None:
        validation.check_groups(groups, first.data.shape[0])
        groups = groups.to(first.data.device, torch.int64)
    condition_list = validate_conditions(conditions, eligible_fraction, first.data)
    return PairingBatch(factors, condition_list, groups, chunk, eligible_fraction)


def _make_factor(
    subscript: str, manifold: object, noise: Tensor, data: Tensor, mask: Tensor | bool | None
) -> Factor:
    validation.check_noise_and_data(noise, data, subscript)
    manifold = _EUCLIDEAN if manifold is None else manifold
    if not isinstance(manifold, Manifold):
        raise TypeError(
            "manifold must be a manifold such as fm.manifolds.Sphere(), or one for each tensor of a tuple "
            f"or dict data; got {describe_type(manifold)}"
        )
    batch_ndim = len(manifold.get_batch_shape(f"data{subscript}", data.shape))
    if batch_ndim == 0:
        raise ValueError(f"data{subscript} needs a batch dimension; got one point of {manifold!r}")
    if mask is None:
        return Factor(subscript, manifold, noise, data, None)
    # As in the loss, a mask applies to tangent vectors, and a point counts if any of its components does.
    mask = to_mask_tensor(mask, data.new_empty(()).expand(manifold.get_tangent_shape(data.shape)))
    mask = mask.any(-1) if mask.ndim > batch_ndim else mask
    return Factor(subscript, manifold, noise, data, mask.expand(data.shape[0], *mask.shape[1:]))
