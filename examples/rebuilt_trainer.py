"""A MONAI trainer is rebuilt in a loop, and reference cycles keep the old ones alive.

Expect `leak`, with the finding that a garbage collection frees it.
"""

from machine import show

from foldrunner import run_folds


def fit(trial, cases):
    import torch
    from monai.engines import SupervisedTrainer

    network = torch.nn.Sequential(torch.nn.Linear(1024, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 1))
    network.to(trial.device)
    trainer = SupervisedTrainer(
        device=trial.device,
        max_epochs=1,
        train_data_loader=torch.utils.data.DataLoader(cases, batch_size=4),
        network=network,
        optimizer=torch.optim.SGD(network.parameters(), lr=1e-3),
        loss_function=torch.nn.MSELoss(),
    )
    trainer.run()
    return trainer


def train(trial):
    import torch

    cases = [{"image": torch.randn(1024), "label": torch.randn(1)} for _ in range(4)]
    for round_ in range(60):
        trainer = fit(trial, cases)
        trial.report(round_, loss=trainer.state.output[0]["loss"])


def options():
    return {}


if __name__ == "__main__":
    show(run_folds(train, **options()))
