"""Networks for the end-to-end benchmarks. Each maps (x, t) to a tensor with the shape of x."""

import torch
from torch import nn


class Policy(nn.Module):
    """An MLP on a flattened chunk of robot actions with `feature_count` elements."""

    def __init__(self, feature_count, width=256):
        super().__init__()
        input_sizes = (feature_count + 1, width, width)
        hidden_layers = [layer for size in input_sizes for layer in (nn.Linear(size, width), nn.SiLU())]
        self.layers = nn.Sequential(*hidden_layers, nn.Linear(width, feature_count))

    def forward(self, x, t):
        return self.layers(torch.cat([x.flatten(1), t[:, None]], 1)).view_as(x)


def create_transformer_blocks(width, depth, head_count):
    options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(width, head_count, 4 * width, **options) for _ in range(depth))
    )


class DiT(nn.Module):
    """A transformer on 4x4 patches of [B, 3, 32, 32] images, with a time embedding added to each token."""

    def __init__(self, width=128, depth=4):
        super().__init__()
        self.patchify, self.unpatchify = nn.Conv2d(3, width, 4, 4), nn.ConvTranspose2d(width, 3, 4, 4)
        self.time_embedding = nn.Linear(1, width)
        self.position_embedding = nn.Parameter(0.02 * torch.randn(64, width))
        self.blocks = create_transformer_blocks(width, depth, head_count=4)

    def forward(self, x, t):
        tokens = (
            self.patchify(x).flatten(2).mT + self.position_embedding + self.time_embedding(t[:, None, None])
        )
        return self.unpatchify(self.blocks(tokens).mT.unflatten(2, (8, 8)))
