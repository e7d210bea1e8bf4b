"""What is made to be shared shows no credential. All of these are made up."""

from dataclasses import replace
from pathlib import Path

import pytest
from support.stored import StoredRun

from foldrunner.core.options.credentials import without_credentials

KEY = "madeUp0123456789abcdefXYZ"


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ({"api_key": "abc", "db.password": 1234}, {"api_key": "***", "db.password": "***"}),
        ({"tracker": {"token": KEY, "keys": ("a", "b")}}, {"tracker": {"token": "***", "keys": ("a", "b")}}),
        ({"wandb_key": KEY}, {"wandb_key": "***"}),
        ("postgresql://anna:a@b@db/cases", "postgresql://***@db/cases"),
        (f"https://host/data?name=a&token={KEY}&n=1", "https://host/data?name=a&token=***&n=1"),
        ("a.py --password a --hf-token=b --api-key 'c d' -a", "a.py --password *** --hf-token=*** --api-key '***' -a"),
        (f"env HF_TOKEN={KEY} a", "env HF_TOKEN=*** a"),
        ("{'secret': 'a b', 'lr': '1'}", "{'secret': '***', 'lr': '1'}"),
    ],
)
def test_credentials_are_hidden(given, shown):
    assert without_credentials(given) == shown


@pytest.mark.parametrize(
    "given",
    [
        {"max_tokens": 12345678, "mask_token": "[MASK]", "eos_token": "<|endoftext|>", "secret_size": 64},
        {"use_auth_token": True, "api_key": None, "model_key": "resnet50_imagenet1k_v2", "image_key": "image"},
        "train.py --max-tokens 512 --use-auth-token --lr 1 --api-key {api_key} anna@example.org",
    ],
)
def test_settings_stay(given):
    assert without_credentials(given) == given


@pytest.mark.filterwarnings("ignore:Means leave out")
def test_no_table_or_report_shows_one_and_the_winner_keeps_its_own(monkeypatch, project):
    monkeypatch.setenv("TRACKER_SECRET", f"env{KEY}")
    stored = StoredRun([{"lr": lr, "api_key": f"{lr}{KEY}"} for lr in (1, 2)], folds=2)
    manifest, argv = stored.folder.manifest(), ["train.py", "--token", f"arg{KEY}"]
    stored.folder.write_manifest(replace(manifest, task=replace(manifest.task, name=" ".join(argv), argv=argv)))
    for fold in range(2):
        stored.attempt(0, fold, metrics={"dice": fold}, reports=[(0, {"loss": 1})])
    stored.attempt(1, 0, metrics={"dice": 1})
    failed = stored.attempt(1, 1, "error", error=f"refused: 2{KEY}")
    failed.log.write_text(f"logging in with env{KEY} and arg{KEY}\n")

    run = stored.run
    shared = [run.write_report().read_text(), run._repr_html_(), run.trials().to_csv(), run.history().to_csv()]
    for layout in ({}, {"layout": "wide"}, {"compare": "dice"}):
        shared += [run.export(kind, **layout) for kind in ("csv", "markdown", "latex")]
    shared.append(run.export(layout="methods"))
    assert [KEY in text for text in shared] == [False] * len(shared)
    assert "logging in with *** and ***" in Path("run/report.html").read_text()
    assert run.best("dice", mode="max").params["api_key"] == f"1{KEY}"
