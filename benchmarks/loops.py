"""Real torch training loops, each written to deserve one verdict. They run on host memory."""

import random

import torch

KEPT = []


def _fit(trial, steps, batch, after_step=lambda step, images, output: None):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, 3, stride=2), torch.nn.ReLU(), torch.nn.Conv2d(16, 16, 3), torch.nn.AdaptiveAvgPool2d(1)
    )
    adam = torch.optim.Adam(model.parameters())
    for step in range(steps):
        images = batch(step)
        loss = (model(images) - 1).square().mean()
        adam.zero_grad()
        loss.backward()
        adam.step()
        after_step(step, images, model)
        trial.report(step, loss=loss)


def _images(step, side=96, count=8):
    return torch.rand(count, 3, side, side)


def plain(trial):
    _fit(trial, 300, _images)


def lazy_cache(trial):
    cache = {}
    _fit(trial, 500, lambda step: cache.setdefault(step % 200, _images(step)))


def with_validation(trial):
    outputs = []

    def validate(step, images, model):
        if step % 60 >= 45:
            outputs.append(images.repeat(8, 1, 1, 1))
        else:
            outputs.clear()

    _fit(trial, 360, _images, validate)


def varying_sizes(trial):
    _fit(trial, 250, lambda step: _images(step, random.choice([48, 64, 96, 128, 192])))


def loader_workers(trial):
    loader = torch.utils.data.DataLoader(torch.rand(400, 3, 96, 96), batch_size=8, shuffle=True, num_workers=2)
    batches = (images for _ in range(6) for images in loader)
    _fit(trial, 300, lambda step: next(batches))


def attached_metric(trial):
    metrics = []
    _fit(trial, 150, _images, lambda step, images, model: metrics.append(model(images).mean()))


def global_list(trial):
    _fit(trial, 300, _images, lambda step, images, model: KEPT.append(images.numpy()))


def leak_to_the_limit(trial):
    kept = []
    _fit(trial, 2000, _images, lambda step, images, model: kept.append(images.repeat(3, 1, 1, 1)))


def one_large_image(trial):
    _fit(trial, 120, lambda step: _images(step, 1600 if step == 100 else random.choice([64, 96, 128])))


def oversized_batch(trial):
    _fit(trial, 20, lambda step: _images(step, count=3000))


VERDICTS = {
    **dict.fromkeys(["plain", "lazy_cache", "with_validation", "varying_sizes", "loader_workers"], "steady"),
    **dict.fromkeys(["attached_metric", "global_list", "leak_to_the_limit"], "leak"),
    "one_large_image": "spike",
    "oversized_batch": "too_big",
}


def train(trial):
    globals()[trial.params["loop"]](trial)
