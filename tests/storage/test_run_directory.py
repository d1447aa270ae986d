import pytest

from learnscope import LearnscopeError
from learnscope.storage.atomic import atomic_path, write_json
from learnscope.storage.run_directory import open_run


def assert_open_run_raises(path, command, message):
    with pytest.raises(LearnscopeError, match=message), open_run(path, command):
        pass


@pytest.mark.parametrize("name", ["notes.txt", "run.json"])
def test_open_run_rejects_directory_with_user_files(tmp_path, name):
    (tmp_path / name).write_text("{}")
    assert_open_run_raises(tmp_path, "index", "did not write")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "{}")]


def test_open_run_rejects_concurrent_run_other_command_and_later_format(tmp_path):
    with open_run(tmp_path, "index") as run:
        run.write_record({}, {})
        assert_open_run_raises(tmp_path, "index", "Another run")
    assert_open_run_raises(tmp_path, "search", "output of `index`")
    write_json(tmp_path / "run.json", {"learnscope_format": 99})
    assert_open_run_raises(tmp_path, "index", "format 99")


def test_atomic_path_preserves_file_after_failed_write(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), atomic_path(tmp_path / "file") as partial:
        partial.write_text("new")
        raise OSError("full")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
