"""Previews go to a writer thread through a queue, faster than it takes them.

After: https://github.com/nagadomi/nunif/issues/700
Verdict: leak
Names: pending
"""

import queue
import threading
import time

import torch
from PIL import Image
from torch import nn


class Writer(threading.Thread):
    def __init__(self):
        super().__init__(daemon=True)
        self.pending = queue.Queue()

    def run(self):
        while self.pending.get():
            time.sleep(0.5)  # a slow disk


def main():
    writer, upscale = Writer(), nn.Upsample(scale_factor=8)
    writer.start()
    for picture in torch.utils.data.DataLoader(torch.rand(220, 3, 90, 90)):
        pixels = upscale(picture)[0].mul(255).byte().permute(1, 2, 0).numpy()
        writer.pending.put(Image.fromarray(pixels))  # made here


main()
