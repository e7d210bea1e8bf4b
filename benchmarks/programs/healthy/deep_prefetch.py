"""A loader's worker runs ahead of training until its long prefetch queue is full of clips.

After: https://github.com/Lightning-AI/litData/issues/141
Verdict: steady
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Clips(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return torch.rand(3, 1, 112, 112).expand(-1, 8, -1, -1), index % 10


def main():
    net = nn.Sequential(nn.Conv3d(3, 16, (2, 4, 4), (2, 4, 4)), nn.ReLU(), nn.Conv3d(16, 16, 3), nn.ReLU())
    net.extend([nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(16, 10)])
    optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
    loader = DataLoader(Clips(), batch_size=4, num_workers=1, prefetch_factor=45)
    for step, (clips, actions) in enumerate(loader):
        for view in (clips, clips.flip(-1)):
            nn.functional.cross_entropy(net(view), actions).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 210:
            break


if __name__ == "__main__":
    main()
