"""Tiles are segmented by a thread pool, and every finished future stays in a dict with its result.

After: https://github.com/simonsobs/sotodlib/pull/884
Verdict: leak
Names: tile_of
"""

from concurrent.futures import ThreadPoolExecutor, as_completed

import torch
from torch import nn

NET = nn.Sequential(nn.Conv2d(3, 24, 3, padding=1), nn.ReLU(), nn.Conv2d(24, 6, 3, padding=1)).eval()


@torch.inference_mode()
def segment(row, column):
    tile = torch.rand(1, 3, 256, 256, generator=torch.Generator().manual_seed(row * 100 + column))
    return NET(tile).softmax(1)  # made here


def main():
    tissue = 0
    with ThreadPoolExecutor(max_workers=2) as pool:
        tile_of = {pool.submit(segment, row, column): (row, column) for row in range(16) for column in range(18)}
        for done in as_completed(tile_of):
            tissue += int((done.result().argmax(1) > 0).sum())
            if tile_of[done][1] == 0:
                print("row", tile_of[done][0], tissue)


if __name__ == "__main__":
    main()
