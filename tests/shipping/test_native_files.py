"""Files that libraries open in native code count like those that Python opens. `.ci/nnunet` has all the libraries."""

import importlib.util

import numpy as np
import pytest

from foldrunner import FoldrunnerError, run_folds

pytestmark = pytest.mark.filterwarnings("ignore::foldrunner.FoldrunnerWarning")


def with_safetensors(path, value=None):
    from safetensors.numpy import load_file, save_file

    if value is None:
        return load_file(path)["mask"].max()
    save_file({"mask": np.full(4, value, np.uint8)}, path)
    return None


def with_simpleitk(path, value=None):
    import SimpleITK

    if value is None:
        return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)).max()
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(np.full((2, 2), value, np.uint8)), path)
    return None


def with_itk(path, value=None):
    import itk

    if value is None:
        return itk.array_from_image(itk.imread(path)).max()
    itk.imwrite(itk.image_from_array(np.full((2, 2), value, np.uint8)), path)
    return None


def with_opencv(path, value=None):
    import cv2

    if value is None:
        return cv2.imread(filename=path).max()
    cv2.imwrite(path, np.full((2, 2), value, np.uint8))
    return None


def with_h5py(path, value=None):
    import h5py

    with h5py.File(path) if value is None else h5py.File(path, mode="w") as file:
        if value is None:
            return file["mask"][()]
        file["mask"] = value
    return None


def with_parquet(path, value=None):
    import pyarrow.parquet

    if value is None:
        return pyarrow.parquet.read_table(path)["mask"][0].as_py()
    pyarrow.parquet.write_table(pyarrow.table({"mask": [value]}), path)
    return None


def library(name, use, ending):
    is_missing = importlib.util.find_spec(name) is None
    return pytest.param(use, ending, id=name, marks=pytest.mark.skipif(is_missing, reason=f"needs {name}"))


LIBRARIES = [
    library("safetensors", with_safetensors, "safetensors"),
    library("SimpleITK", with_simpleitk, "nii"),
    library("itk", with_itk, "nrrd"),
    library("cv2", with_opencv, "png"),
    library("h5py", with_h5py, "h5"),
    library("pyarrow", with_parquet, "parquet"),
]


@pytest.mark.parametrize(("use", "ending"), LIBRARIES)
def test_a_corrected_mask_with_a_computed_path_does_not_keep_its_score(project, use, ending):
    def call(**options):
        run = run_folds(lambda trial: use(f"mask{trial.fold}.{ending}"), cv=1, out="run", **options)
        return run.trials()[["metrics.score", "attempts"]].values.tolist()

    use(f"mask0.{ending}", 1)
    assert call() == call() == [[1, 1]]
    use(f"mask0.{ending}", 2)
    with pytest.raises(FoldrunnerError, match="mask0"):
        call()
    assert call(on_change="rerun") == [[2, 2]]


@pytest.mark.parametrize(("use", "ending"), LIBRARIES)
def test_a_fold_that_saves_over_anothers_file_fails_and_the_content_is_kept(project, use, ending):
    trials = run_folds(lambda trial: use(f"best.{ending}", trial.fold + 1) or 1, cv=2, out="run").trials()
    assert trials.status.tolist() == ["done", "error"]
    (kept,) = project.path.glob(f"run/**/best.{ending}")
    assert use(str(kept)) == 1
