"""The pairing step of `compute_loss`, which `FlowMatching` and `MeanFlow` share."""

from collections.abc import Mapping

from torch import Tensor

from fmkernels.coupling.batch import Manifolds
from fmkernels.coupling.conditions import Conditions
from fmkernels.coupling.exact import ot_permutation
from fmkernels.model.conditioning import find_per_sample_values
from fmkernels.model.structure import State, Structure
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.validation import check_option


def check_coupling(coupling: str) -> None:
    check_option("coupling", coupling, ("independent", "ot"))


def apply_coupling(
    coupling: str,
    noise: State,
    data: State,
    *,
    model_kwargs: Mapping[str, object] | None,
    groups: Tensor | None,
    conditions: Conditions,
    manifold: Manifolds = None,
    mask: State = None,
) -> State:
    """Returns `noise`, which may be lazy, reordered so that each row is paired with that row of `data`.

    Raises:
        ValueError: If `groups` or `conditions` would be ignored, or if both are None although `model_kwargs`
            holds a value for each sample.
    """
    is_declared = groups is not None or conditions is not None
    if coupling == "independent":
        if is_declared:
            raise ValueError(f"{'conditions' if groups is None else 'groups'} requires coupling='ot'")
        return noise
    structure = Structure(data, "data")
    if not is_declared:
        batch_size = structure.flatten("data", data)[0].shape[0]
        for name in find_per_sample_values("model_kwargs", model_kwargs, batch_size):
            raise ValueError(
                f"{name} has a row for each sample, so the model looks conditional. Pairing would make the "
                "noise depend on that condition, and samples would be biased. Pass class labels as groups=, "
                "or any other condition as conditions=. If it is not a condition, pass conditions=()."
            )
    leaves = [x.tensor() if isinstance(x, LazyNoise) else x for x in structure.flatten("noise", noise)]
    index = ot_permutation(
        structure.pack(leaves), data, groups=groups, conditions=conditions, manifold=manifold, mask=mask
    )
    return structure.pack([leaf.index_select(0, index) for leaf in leaves])
