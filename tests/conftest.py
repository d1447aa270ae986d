import json
import os
from pathlib import Path

import pytest
from hypothesis import settings

import tiny
from learnscope.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Start the longest test first, so that no worker is left to run it alone at the end."""
    items.sort(key=lambda item: item.path.name != "test_demo.py")


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LEARNSCOPE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def get_external_data_path():
    """Return a function that gets the path of a dataset in LEARNSCOPE_DATA, or skips the test."""

    def get_dataset_path(name):
        path = Path(os.environ.get("LEARNSCOPE_DATA", "/nonexistent")) / name
        if not path.exists():
            pytest.skip(f"LEARNSCOPE_DATA has no {name}")
        return path

    return get_dataset_path


@pytest.fixture
def cli(capsys):
    """Return a function that runs a command and returns its stdout, or its stderr if `fails`."""

    def run_command(*arguments, fails=False):
        capsys.readouterr()
        exit_code = main([str(argument) for argument in arguments])
        stdout, stderr = capsys.readouterr()
        assert bool(exit_code) == fails, stderr
        if fails:
            assert not stdout
            return stderr
        return json.loads(stdout) if "--json" in arguments else stdout

    return run_command
