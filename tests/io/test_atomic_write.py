import pathlib
import time

import filelock
import pandas as pd
import pytest

from jaxmarl_gp.io import atomic_write


def test_symlinks_do_not_redirect_writes(tmp_path):
    (directory := tmp_path / "run").mkdir()
    (outside := tmp_path / "outside").write_text("original")
    for name in (".summary.csv.partial", "summary.csv", ".lock"):
        (directory / name).symlink_to(outside)
    with atomic_write.lock_directory(directory):
        atomic_write.write_csv(directory / "summary.csv", pd.DataFrame({"a": [1]}))
    assert outside.read_text() == "original"
    assert (directory / "summary.csv").read_text() == "a\n1\n"
    (directory / "report").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="symbolic link"):
        atomic_write.make_subdirectory(directory / "report")


def test_replacing_an_open_file_is_retried_a_bounded_number_of_times(tmp_path, monkeypatch):
    file, replace, failures, delays = tmp_path / "run.json", pathlib.Path.replace, [1, 1], []

    def replace_as_on_windows(source, target):
        if failures and failures.pop():
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(pathlib.Path, "replace", replace_as_on_windows)
    monkeypatch.setattr(time, "sleep", delays.append)
    atomic_write.write_json(file, "first")
    assert len(delays) == 2
    failures += [1] * 100
    with pytest.raises(OSError, match=r"cannot write .*run\.json: Access is denied"):
        atomic_write.write_json(file, "second")
    assert atomic_write.read_json(file) == "first" and sum(delays) < 5
    assert list(tmp_path.iterdir()) == [file]


def test_stale_marker_lock_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)  # no flock on this filesystem
    (tmp_path / ".lock").touch()
    with pytest.raises(ValueError, match=r"delete .*\.lock"), atomic_write.lock_directory(tmp_path):
        pass
