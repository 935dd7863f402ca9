"""Small models of the average velocity, on [B, 5, 8] inputs."""

import torch
import torch.nn.functional as F
from torch import nn

NULL_LABEL = 3


class Conditional(nn.Module):
    """An attention block on a class label. `layer` is applied to its hidden state."""

    def __init__(self, layer=None):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(NULL_LABEL + 1, 8), nn.LayerNorm(8)
        self.qkv, self.output_layer = nn.Linear(8, 24), nn.Linear(8, 8)
        self.layer = nn.Identity() if layer is None else layer

    def forward(self, x, r, t, labels):
        condition = self.embedding(labels) * (1 + r * t)[:, None].to(x.dtype)
        hidden = self.layer(self.norm(x * t.cos()[:, None, None].to(x.dtype) + condition[:, None]))
        attended = F.scaled_dot_product_attention(*self.qkv(hidden)[:, None].chunk(3, -1))
        return self.output_layer(attended[:, 0] + hidden / 2)


class Transformer(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, "gelu", batch_first=True)

    def forward(self, x, r, t, shift=0.0):
        return self.layer(x * t.cos()[:, None, None].to(x.dtype) + (r * t)[:, None, None].to(x.dtype) + shift)


class Linear(nn.Linear):
    def forward(self, x, r, t):
        return super().forward(x * t[:, None, None]).sin() * r[:, None, None]


def compute_gradients(loss, model):
    return torch.autograd.grad(loss.sum(), list(model.parameters()))
