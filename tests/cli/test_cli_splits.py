import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from foldrunner import FoldrunnerError
from foldrunner.cli.app import app
from foldrunner.core.options.run_options import Splitting
from foldrunner.session.plan import split_data

DRAWN = ("cases.csv", "--cv", "3", "--groups", "patient")


@pytest.fixture(autouse=True)
def cases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"images/c{n}_0000.nii.gz,{n // 2:03},{'ab'[n % 2]}" for n in range(12)]
    Path("cases.csv").write_text("\n".join(["image,patient,kind", *rows]))


def splits(*arguments):
    return CliRunner().invoke(app, ["splits", *arguments], catch_exceptions=False).stdout


def sides(data="cases.csv", **options):
    return [(train.tolist(), val.tolist()) for train, val in split_data(data, Splitting(**options)).division.sides]


def read_csv(name):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_prints_balance_and_audit():
    text = " ".join(splits(*DRAWN, "--stratify", "kind").split())
    assert "12 cases in 3 splits, from StratifiedGroupKFold with seed 0." in text
    assert "2 8 4 4 2 a: 2, b: 2 No case or group is on both sides" in text
    assert "Warning" not in text


def test_no_all_clear_beside_a_shared_file():
    Path("pairs.csv").write_text("fixed,moving,fold\na.nii,b.nii,0\nb.nii,c.nii,1\nd.nii,e.nii,1\n")
    text = splits("pairs.csv", "--allow-leakage")
    assert "1 file on both" in text and "No case" not in text


def test_says_what_to_pass_for_images_under_another_root():
    Path("list.json").write_text(json.dumps({"training": ["a.nii", "b.nii"]}))
    assert '"dataroot"' in splits("list.json", "--cv", "2")
    Path("a.nii").touch()
    assert '"dataroot"' not in splits("list.json", "--cv", "2")


def test_json_holds_the_audit():
    document = json.loads(splits("cases.csv", "--cv", "kind", "--groups", "patient", "--allow-leakage", "--json"))
    assert (document["cases"], len(document["leaks"]), document["balance"][1]["val"]) == (12, 2, 6)


def test_leak_exits_with_2_and_exports_nothing():
    arguments = ["splits", "cases.csv", "--cv", "kind", "--groups", "patient", "--export", "out.csv"]
    ended = subprocess.run([sys.executable, "-m", "foldrunner", *arguments], capture_output=True, text=True)
    assert ended.returncode == 2 and ended.stderr.startswith("Error: Fold 0 has 6 groups on both")
    assert not Path("out.csv").exists()


@pytest.mark.parametrize("name", ["out.csv", "out.json"])
def test_exported_list_gives_the_same_cases_and_splits(name):
    splits(*DRAWN, "--export", name)
    assert sides(name) == sides(cv=3, groups="patient")
    assert split_data(name, Splitting()).cases.rows[0].items() > {
        ("image", "images/c0_0000.nii.gz"),
        ("patient", "000"),
    }


@pytest.mark.slow
def test_monai_reads_the_auto3dseg_export():
    from monai.auto3dseg.utils import datafold_read

    splits(*DRAWN, "--export", "out.json")
    for fold, (_, val) in enumerate(sides(cv=3, groups="patient")):
        read = datafold_read("out.json", "/data", fold)[1]
        assert [case["image"] for case in read] == [f"/data/images/c{n}_0000.nii.gz" for n in val]


def test_auto3dseg_export_keeps_validation_and_test_lists():
    document = {side: [{"image": f"{side}.nii"}] for side in ("training", "validation", "testing")}
    Path("list.json").write_text(json.dumps(document))
    splits("list.json", "--export", "out.json")
    assert json.loads(Path("out.json").read_text()) == document


def test_auto3dseg_export_does_not_turn_an_unused_validation_list_into_test_cases():
    document = {side: [{"image": f"{side}.nii"}] for side in ("validation", "testing")}
    document["training"] = [{"image": f"{fold}.nii", "fold": fold} for fold in range(2)]
    Path("list.json").write_text(json.dumps(document))
    splits("list.json", "--export", "out.json")
    assert json.loads(Path("out.json").read_text())["testing"] == document["testing"]


def test_nnunet_export_names_cases_and_reads_back():
    splits(*DRAWN, "--repeats", "2", "--export", "splits_final.json")
    expected = sides(cv=3, groups="patient", repeats=2)
    assert json.loads(Path("splits_final.json").read_text())[0]["val"] == [f"c{n}" for n in expected[0][1]]
    assert sides(cv="splits_final.json") == expected


def test_repeats_export_one_row_per_case_and_split():
    splits(*DRAWN, "--repeats", "2", "--export", "out.csv")
    rows = read_csv("out.csv")
    last = [row["image"] for row in rows if (row["repeat"], row["fold"], row["side"]) == ("1", "2", "val")]
    assert len(rows) == 6 * 12
    assert last == [f"images/c{n}_0000.nii.gz" for n in sides(cv=3, groups="patient", repeats=2)[-1][1]]


def test_export_replaces_no_other_content_and_is_as_private_as_the_list():
    Path("cases.csv").chmod(0o600)
    for _ in range(2):
        splits(*DRAWN, "--export", "out.csv")
    first = Path("out.csv").read_bytes()
    with pytest.raises(FoldrunnerError, match="would be lost"):
        splits(*DRAWN, "--seed", "1", "--export", "out.csv")
    assert Path("out.csv").read_bytes() == first and Path("out.csv").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("name", ["out.csv", "out.json"])
def test_marked_test_cases_stay_test_cases_in_an_export(name):
    Path("marked.csv").write_text("image,split\n" + "".join(f"{n}.nii,train\n" for n in range(4)) + "9.nii,test\n")
    assert "In no split: 1 case" in splits("marked.csv", "--cv", "2", "--export", name)
    assert sides(name) == sides("marked.csv", cv=2) and "9.nii" in Path(name).read_text()


def test_users_text_stays_text():
    texts = ["=1+1", "@SUM(A1)", "-2+3", "\t+x", "[bold]x[/red]", "\x1b[2Jy"]
    Path("list.json").write_text(json.dumps([{"=kind": text, "dose": -1.5} for text in texts * 2]))
    shown = splits("list.json", "--cv", "2", "--stratify", "=kind", "--export", "out.csv")
    assert "[bold]x[/red]: 1" in shown and "\x1b" not in shown
    rows = read_csv("out.csv")
    assert [row["'=kind"] for row in rows[:5]] == ["'=1+1", "'@SUM(A1)", "'-2+3", "'\t+x", "[bold]x[/red]"]
    assert rows[0]["dose"] == "-1.5"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--export", "./cases.csv"], "would be lost"),
        (["--export", "out.txt"], "Add --format"),
        (["--export", "out.txt", "--format", "xml"], "must be one of"),
        (["--format", "csv"], "--export"),
        (["--export", "cases.csv/out.csv"], "Cannot write"),
        (["--export", "out.json", "--repeats", "2"], "cannot express repeats"),
    ],
)
def test_bad_export_is_refused(arguments, message):
    with pytest.raises(FoldrunnerError, match=message):
        splits(*DRAWN, *arguments)
