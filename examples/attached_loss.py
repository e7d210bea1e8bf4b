"""A loop keeps a tensor that is still attached to its graph, in a running total or in a list.

Expect `leak`, the MiB per step, and the variable, function and file that hold it.
"""

from machine import show

from foldrunner import run_folds


def train(trial):
    import torch

    weights = torch.zeros(1024, 1, device=trial.device, requires_grad=True)
    total_error, errors = 0, []
    for step in range(120):
        images = torch.randn(512, 1024, device=trial.device)  # 2 MiB
        counts = images[:, :8].sum(dim=1, keepdim=True)
        loss = (images @ weights - counts).square().mean()
        loss.backward()
        with torch.no_grad():
            weights -= 0.1 * weights.grad
        weights.grad = None

        # Only logged, so no backward pass ever frees its graph, which holds the images. The cure is error.item().
        error = (images @ weights - counts).abs().mean()
        if trial.params["kept_in"] == "total":
            total_error += error
        else:
            errors.append(error)
        trial.report(step, loss=loss)


def options():
    return {"params": {"kept_in": ["total", "list"]}, "n_jobs": 2}


if __name__ == "__main__":
    show(run_folds(train, **options()))
