"""A video segmenter attends to its last six frames, but its state keeps the features and masks of them all.

After: https://github.com/facebookresearch/sam2/issues/545
Verdict: leak
Names: state | past_frames
"""

import torch
from torch import nn


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Conv2d(3, 64, 8, 8)
        self.decoder = nn.Sequential(nn.Conv2d(64, 32, 3, padding=1), nn.GELU(), nn.Conv2d(32, 3, 1))

    def start(self):
        return {"frame_count": 0, "per_video": {"past_frames": {}}}

    @torch.inference_mode()
    def propagate(self, state, frames):
        past = state["per_video"]["past_frames"]
        for index, frame in enumerate(frames):
            features = self.encoder(frame)  # made here
            recent = [past[earlier]["features"] for earlier in range(max(0, index - 6), index)]
            coarse = self.decoder(torch.stack([features, *recent]).mean(0))
            logits = nn.functional.interpolate(coarse, scale_factor=4, mode="bilinear")  # made here
            past[index] = {"features": features, "logits": logits}
            state["frame_count"] += 1
            yield index, logits > 0


def camera(length):
    for _ in range(length):
        yield torch.rand(1, 3, 320, 320)


segmenter = Segmenter().eval()
state = segmenter.start()
for frame_index, masks in segmenter.propagate(state, camera(900)):
    if frame_index % 100 == 0:
        print(frame_index, masks.sum((0, 2, 3)).tolist())
