"""Pairs noise with a memory-mapped data set in the workers of a DataLoader.

python examples/semidiscrete_loader.py images.npy labels.npy
"""

import argparse

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import fmkernels as fm


class PairedBatches(Dataset):
    """Each item is a batch of (noise, data, labels). It holds the path, since pickling a memmap copies it."""

    def __init__(self, coupling, path, labels, batch_size, batch_count):
        self.coupling, self.path, self.labels = coupling, path, labels
        self.batch_size, self.batch_count = batch_size, batch_count

    def __len__(self):
        return self.batch_count

    def __getitem__(self, _):
        images = np.load(self.path, mmap_mode="r")
        noise = torch.randn(self.batch_size, *images.shape[1:])  # The DataLoader seeds each worker.
        labels = self.labels[torch.randint(len(self.labels), (self.batch_size,))]
        index = self.coupling.pair(noise, groups=labels)
        return noise, torch.from_numpy(images[index.numpy()]), labels


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", help="a .npy file of shape [N, ...]")
    parser.add_argument("labels", help="a .npy file of N integers")
    parser.add_argument("--projection-dim", type=int, help="pair on this many principal components")
    args = parser.parse_args()
    images, labels = np.load(args.images, mmap_mode="r"), torch.from_numpy(np.load(args.labels))
    coupling = fm.SemiDiscreteCoupling(images, groups=labels, projection_dim=args.projection_dim).fit()
    batches = PairedBatches(coupling, args.images, labels, batch_size=256, batch_count=4)
    for noise, data, _ in DataLoader(batches, batch_size=None, num_workers=2):
        correlation = torch.corrcoef(torch.stack([noise.flatten(), data.float().flatten()]))[0, 1]
        print(f"a batch of shape {list(data.shape)}, with a noise-data correlation of {correlation:.3f}")


if __name__ == "__main__":
    main()
