"""A case is also known by the content of its image."""

import gzip
import io
import os
import random
import shutil
import types
from pathlib import Path

import psutil
import pytest
from sklearn.model_selection import LeaveOneOut

from foldrunner.core.options.run_options import Splitting
from foldrunner.data.audit import audit_test_set
from foldrunner.data.cases import Cases
from foldrunner.errors import DataError
from foldrunner.session.plan import split_data


def write(contents):
    names = [f"{number}.nii" for number in range(len(contents))]
    for name, content in zip(names, contents, strict=True):
        Path(name).write_bytes(content if isinstance(content, bytes) else random.Random(content).randbytes(8192))
    return names


def audit(data, **options):
    return split_data(data, Splitting(cv=LeaveOneOut(), **options)).audit["leaks"]


class Folder(types.SimpleNamespace):
    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        raise AssertionError("a case was loaded")


FORMS = {
    "image": lambda names: [{"image": name, "label": 0} for name in names],
    "after a mask": lambda names: [{"mask": f"mask{name}", "scan": name} for name in names],
    "channels": lambda names: [{"image": [name, name]} for name in names],
    "paths": lambda names: list(map(Path, names)),
    "pairs": lambda names: [(name, 0) for name in names],
    "a dataset": lambda names: Folder(samples=[(name, 0) for name in names]),
}


@pytest.mark.parametrize("duplicate", [shutil.copy, os.link, os.symlink])
@pytest.mark.parametrize("form", FORMS)
def test_a_copy_or_link_on_the_other_side_is_refused(form, duplicate):
    names = write(range(5))
    assert audit(FORMS[form](names)) == []
    duplicate(names[1], "again.nii")
    with pytest.raises(DataError, match=r"equal content.*case 1, case 5"):
        audit(FORMS[form]([*names, "again.nii"]))


def test_copies_may_stay_on_one_side():
    assert split_data(write([0, 0, 1, 2]), Splitting(cv=2, groups=list("aabb"))).audit["leaks"] == []


def test_a_copy_in_another_lists_folder_is_refused():
    Path("cases.csv").write_text("\n".join(["image", *write(range(4))]))
    Path("other").mkdir()
    Path("other/cases.csv").write_text("image\n2.nii\n")
    Path("other/2.nii").write_bytes(random.Random(9).randbytes(8192))
    assert audit_test_set(Cases("cases.csv"), Cases("other/cases.csv"), None, False) == []
    shutil.copy("0.nii", "other/2.nii")
    with pytest.raises(DataError, match="equal content"):
        audit_test_set(Cases("cases.csv"), Cases("other/cases.csv"), None, False)


def black(file_format):
    content = io.BytesIO()
    pytest.importorskip("PIL.Image").new("RGB", (512, 512)).save(content, file_format)
    return content.getvalue()


BLANKS = {
    "empty": b"",
    "raw": bytes(2**21),
    "gzip": gzip.compress(bytes(2**24)),
    "png": black("PNG"),
    "jpeg": black("JPEG"),
}


@pytest.mark.parametrize("kind", BLANKS)
def test_blank_images_are_no_case(kind):
    assert audit(write([BLANKS[kind], BLANKS[kind], 1, 2])) == []


def test_a_placeholder_is_no_case_but_oversampled_images_are():
    assert audit(write([0] * 5 + [1, 2, 3])) == []
    with pytest.raises(DataError, match="equal content"):
        audit(write([0, 1, 2, 3] * 5))


def test_equal_masks_and_one_equal_channel_are_no_copies():
    names = write([0, 1, 2, 9, 9])
    assert audit([{"image": names[n], "label": names[n + 3]} for n in range(2)]) == []
    assert audit([{"image": [names[n + 3], names[n]]} for n in range(2)]) == []


def test_images_that_differ_in_one_byte_differ():
    content = random.Random(0).randbytes(2**20)
    assert audit(write([b"a" + content, b"b" + content])) == []


def test_large_images_of_one_size_are_hardly_read():
    names = [f"{number}.nii" for number in range(200)]
    for number, name in enumerate(names):
        with open(name, "wb") as file:
            file.seek(2**25 - 100)
            file.write(random.Random(number).randbytes(200))
            file.truncate(2**26)
    audit(names[:2])  # for the imports
    before = psutil.Process().io_counters().read_chars
    assert audit(names) == []
    assert psutil.Process().io_counters().read_chars - before < 200 * 2**14


@pytest.fixture
def many(tmp_path, monkeypatch):
    """Gives enough images of one size for their comparison to be cached, and a function that audits them."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    names = write(range(1000))
    halves = [(range(500), range(500, 1000))]
    return names, lambda: split_data(names, Splitting(cv=halves, allow_leakage=True)).audit["leaks"]


@pytest.mark.parametrize("copies", [0, 1])
def test_many_images_are_not_read_again(many, copies):
    names, leaks = many
    if copies:
        shutil.copy(names[0], names[-1])
    first = leaks()
    before = psutil.Process().io_counters().read_chars
    assert leaks() == first and len(first) == copies
    assert psutil.Process().io_counters().read_chars - before < 100 * 4096


def test_an_image_that_becomes_a_copy_is_found_though_its_size_and_time_stay(many):
    names, leaks = many
    assert leaks() == []
    status = os.stat(names[-1])
    shutil.copy(names[0], names[-1])
    os.utime(names[-1], ns=(status.st_atime_ns, status.st_mtime_ns))
    assert len(leaks()) == 1


def test_a_cache_that_cannot_be_written_changes_nothing(many, tmp_path):
    names, leaks = many
    (tmp_path / "cache").write_text("a file")
    shutil.copy(names[0], names[-1])
    assert len(leaks()) == len(leaks()) == 1
