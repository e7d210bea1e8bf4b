"""A Grad-CAM object is built for each image; the old ones stay hooked to the layer and go on recording.

After: https://github.com/jacobgil/pytorch-grad-cam/issues/132
Verdict: leak
Names: _forward_hooks | recorded
"""

import torch
from torch import nn


class GradCam:
    def __init__(self, model, layer):
        self.model, self.recorded = model, []
        layer.register_forward_hook(self.record)

    def record(self, module, inputs, output):
        self.latest = output
        self.recorded.append(output.detach().clone())  # made here

    def __call__(self, image):
        (gradient,) = torch.autograd.grad(self.model(image).max(), self.latest)
        return (gradient.mean((2, 3), keepdim=True) * self.recorded[-1]).sum(1).relu()


def stage(before, after):
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))


def main():
    features = nn.Sequential(stage(3, 32), stage(32, 64), stage(64, 64), stage(64, 64))
    classifier = nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)).eval()
    for index in range(130):
        cam = GradCam(classifier, features[-1])
        heat = cam(torch.rand(1, 3, 224, 224))
        print(index, "hottest cell:", int(heat.argmax()))
        del cam


if __name__ == "__main__":
    main()
