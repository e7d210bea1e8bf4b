import numpy as np
import pytest
from support.stored import StoredRun

from foldrunner import FoldrunnerError
from foldrunner.core.trial.prediction_values import save_predictions


@pytest.fixture
def torch():
    import torch  # late, so that collecting the tests stays quick

    return torch


@pytest.fixture
def ensembles():
    from foldrunner.integrations.monai import ensemble

    return ensemble


@pytest.fixture
def trained(torch):
    """Two configs of three folds: the run, how to build a network, and the networks of the better config."""

    def build(params):
        return torch.nn.Sequential(torch.nn.Conv2d(1, params["classes"], 1), torch.nn.Dropout())

    torch.manual_seed(0)
    stored, networks = StoredRun([{"classes": 1}, {"classes": 3}], folds=3), []
    for config in range(2):
        for fold in range(3):
            folder = stored.attempt(config, fold, metrics={"dice": config}).trial.work
            networks.append(build(stored.configs[config].params).eval())
            torch.save(networks[-1].state_dict(), folder / "model.pt")
            torch.save({"net": networks[-1].state_dict()}, folder / f"checkpoint_{fold}.pt")
    return stored, build, networks[3:]


def test_the_mean_of_a_configs_folds(torch, ensembles, trained):
    stored, build, networks = trained
    images = torch.randn(2, 1, 4, 5)
    expected = sum(network(images).softmax(dim=1) for network in networks) / 3
    best = stored.run.best("dice", mode="max")
    torch.testing.assert_close(ensembles.load_ensemble(stored.run, build, config=best)(images), expected)
    by_pattern = ensembles.load_ensemble("run", build, config=best.config, file="checkpoint_*.pt", key="net")
    torch.testing.assert_close(by_pattern(images), expected)


def test_a_vote_goes_by_the_majority_and_a_mean_by_confidence(torch, ensembles):
    def predict(logits, *options):
        members = [torch.nn.Linear(1, len(one)) for one in logits]
        for member, one in zip(members, logits, strict=True):
            member.load_state_dict({"weight": torch.tensor(one)[:, None], "bias": torch.zeros(len(one))})
        return ensembles.FoldEnsemble(members, *options)(torch.tensor([[1.0], [-1.0]]))

    classes = [[9.0, 1, 2], [0.1, 0.0, 0.2], [0.0, 0.1, 0.2]]
    assert predict(classes, "vote").tolist() == [[0, 0, 1], [0, 1, 0]]
    assert predict(classes, "mean")[0].argmax() == 0
    assert predict([[9.0], [-0.1], [-0.1]], "vote").tolist() == [[0], [1]]
    assert predict([[9.0], [-0.1], [-0.1]], "mean")[0] > 0.5
    assert predict([[1.0, 1], [1.0, 1], [-1.0, 1]], "vote", "sigmoid").tolist() == [[1, 1], [0, 0]]
    assert predict([[9.0], [1.0]], "mean", "none").tolist() == [[5], [-5]]


@pytest.mark.parametrize("method", ["mean", "vote"])
def test_a_sliding_window_over_monais_tensors(torch, ensembles, trained, method):
    from monai.data import MetaTensor, list_data_collate
    from monai.inferers import sliding_window_inference

    stored, build, _ = trained
    images = list_data_collate([MetaTensor(torch.randn(1, 8, 8)) for _ in range(2)])
    for config in stored.configs:
        ensemble = ensembles.load_ensemble(stored.run, build, config=config.id, method=method)
        expected = ensemble(images.as_tensor())
        for output in (ensemble(images), sliding_window_inference(images, (4, 4), 3, ensemble)):
            torch.testing.assert_close(output.as_subclass(torch.Tensor), expected)


def test_an_ensemble_is_never_of_fewer_or_other_networks(ensembles, trained):
    stored, build, networks = trained
    config = stored.configs[1].id
    for message, builder, options in [
        ("2 configs", build, {}),
        ("'c1'", build, {"config": "c1"}),
        (r"\*\.pt.* 2\b", build, {"config": config, "file": "*.pt"}),
        (r"best\.pt.* 0\b", build, {"config": config, "file": "best.pt"}),
        ("'nets'.*'net'", build, {"config": config, "file": "check*", "key": "nets"}),
        ("build", lambda params: networks[0], {"config": config}),
    ]:
        with pytest.raises(FoldrunnerError, match=message):
            ensembles.load_ensemble(stored.run, builder, **options)
    stored.attempt(1, 2, "timeout")
    with pytest.raises(FoldrunnerError, match=r"r0f2 \(timeout\)"):
        ensembles.load_ensemble(stored.run, build, config=config)


def test_tensors_are_saved_as_predictions(torch):
    from monai.data import MetaTensor

    stored = StoredRun([{}], folds=2, sizes=(2, 2))
    given = [torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True), [MetaTensor([1, 2]), torch.tensor(0.5)]]
    for fold, values in enumerate(given):
        save_predictions(stored.attempt(0, fold, metrics={"dice": 1}).trial, values, [2 * fold, 2 * fold + 1], list)
    back = stored.run.predictions()["prediction"]
    assert [np.asarray(value).tolist() for value in back] == [[1, 1, 1], [1, 1, 1], [1, 2], 0.5]
