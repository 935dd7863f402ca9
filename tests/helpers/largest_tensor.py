"""A dispatch mode that records the largest number of elements in any op's result."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LargestTensorMode(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.size = max(self.size, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x)), 0)
        return result
