"""A state that is one tensor, or a flat tuple, list or dict of tensors. Each tensor is a leaf."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fmkernels.ops import validation

type State = Any
"""A tensor, or a flat tuple, list or dict of tensors. A union would make each caller narrow the result."""

OUTPUT_ATTRIBUTES = ("sample", "logits")


def unwrap_output(output: object, attributes: Sequence[str] = OUTPUT_ATTRIBUTES) -> Any:
    """Returns the element of a 1-tuple, or the first of `attributes` that `output` has, or `output`."""
    if isinstance(output, (tuple, list)) and len(output) == 1:
        return output[0]
    for attribute in attributes:
        if (prediction := getattr(output, attribute, None)) is not None:
            return prediction
    return output


def _describe(value: object) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of length {len(value)}"
    return validation.describe_type(value)


class Structure:
    """Converts between the container of a state `x` and its leaves. Error messages call the state `name`."""

    def __init__(
        self, x: State, name: str = "x", output_attributes: Sequence[str] = OUTPUT_ATTRIBUTES
    ) -> None:
        self._name, self._output_attributes = name, output_attributes
        self.is_dict = not isinstance(x, Tensor) and isinstance(x, Mapping)
        self.is_tensor = not self.is_dict and not isinstance(x, (tuple, list))
        self.keys: list[Hashable] = [None] if self.is_tensor else list(x if self.is_dict else range(len(x)))
        self._container = dict if self.is_dict else type(x)
        self._accepted_types: Any = (dict, Mapping) if self.is_dict else (tuple, list)
        if not self.keys:
            raise ValueError(f"{name} must hold at least one tensor; got {_describe(x)}")

    def get_leaf_names(self, name: str | None = None) -> list[str]:
        """Returns `name` followed by each leaf's subscript. The default is the name of the state."""
        name = self._name if name is None else name
        return [name] if self.is_tensor else [f"{name}[{key!r}]" for key in self.keys]

    def pack(self, leaves: Sequence[object]) -> State:
        if self.is_tensor:
            return leaves[0]
        if self.is_dict:
            return dict(zip(self.keys, leaves))
        container = self._container
        return container(leaves) if container is tuple or container is list else container(*leaves)

    def _match_leaves(self, value: State) -> Sequence[Any] | None:
        if self.is_tensor:
            return [value]
        if not isinstance(value, self._accepted_types) or len(value) != len(self.keys):
            return None
        if not self.is_dict:
            return value
        leaves = [value[key] for key in self.keys if key in value]
        return leaves if len(leaves) == len(self.keys) else None

    def flatten(self, name: str, value: State) -> Sequence[Any]:
        """Returns the leaves of `value`, which must have this structure."""
        leaves = self._match_leaves(value)
        if leaves is not None:
            return leaves
        container = _describe(self.pack(self.keys))
        expected = f"{name} must be {container}, as {self._name} is; got {_describe(value)}"
        if not isinstance(value, self._accepted_types):
            raise TypeError(expected)
        keys = list(value if self.is_dict else range(len(value)))
        problems = [f"{name}[{key!r}] is missing" for key in self.keys if key not in keys]
        problems += [f"{name}[{key!r}] is unexpected" for key in keys if key not in self.keys]
        raise ValueError(f"{expected}: {', '.join(problems)}")

    def flatten_output(self, name: str, output: object) -> Sequence[Tensor]:
        """Returns the leaves of a model's output, which may be wrapped as `unwrap_output` describes."""
        if self.is_tensor and isinstance(output, Tensor):
            return (output,)
        leaves = self._match_leaves(output)
        if leaves is not None and isinstance(leaves[0], Tensor):
            return leaves
        unwrapped = unwrap_output(output, self._output_attributes)
        return self.flatten(name, unwrapped if self._match_leaves(unwrapped) is not None else output)

    def broadcast(self, name: str, option: State) -> Sequence[Any]:
        """Returns an option for each leaf, from one for all or from a container. A dict may omit keys."""
        if self.is_tensor or not isinstance(option, (Mapping, tuple, list)):
            return [option] * len(self.keys)
        if self.is_dict and isinstance(option, Mapping):
            option = {**dict.fromkeys(self.keys), **option}
        return self.flatten(name, option)

    def get_manifolds(self, manifold: Any) -> Sequence[Any]:
        """Returns the manifold of each leaf from `path.manifold`: None, a manifold, or a container."""
        if not isinstance(manifold, (Mapping, tuple, list)):
            return [manifold] * len(self.keys)
        if self.is_tensor:
            raise TypeError(f"{self._name} must be {_describe(manifold)}, as path.manifold is; got a tensor")
        return self.flatten("path.manifold", manifold)


def check_leaf(name: str, value: Tensor, expected_name: str, expected: Tensor) -> None:
    """Checks that `value` is a floating-point tensor of the shape and device of `expected`."""
    validation.check_field(name, value)
    if value.shape != expected.shape:
        raise ValueError(
            f"{name} has shape {list(value.shape)}, but {expected_name} has {list(expected.shape)}"
        )
    if value.device != expected.device:
        raise ValueError(f"{name} is on device {value.device}, but {expected_name} is on {expected.device}")
