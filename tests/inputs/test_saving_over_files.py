"""`save` respects what is already at its path."""

import os
import stat

import pytest

import jaxreg

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and pipes")


@pytest.fixture
def fit():
    return jaxreg.fit([1, 2, 3], [3, 5, 8])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "fit.json").write_text("old")
    return tmp_path / "fit.json"


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_files_mode_is_kept_also_through_a_link(fit, path, mode):
    path.chmod(mode)
    link = path.with_name("link.json")
    link.symlink_to(path)
    fit.save(link)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == mode
    assert jaxreg.load(path).params.tolist() == fit.params.tolist()


def test_a_read_only_file_is_refused(fit, path):
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        fit.save(path)
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


def test_a_pipe_or_a_folder_is_refused(fit, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="pipe or a device"):
        fit.save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()
    with pytest.raises(IsADirectoryError, match="folder"):
        fit.save(tmp_path)
