"""After a kill, a full disk or corruption, a command is correct or it reports an error."""

import contextlib
import errno
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from multiprocessing import forkserver
from pathlib import Path

import numpy as np
import pytest

import commands
import tiny
from commands import build_arguments, read_results, run_command
from learnscope import LearnscopeError
from learnscope.storage.atomic import PARTIAL_PREFIX
from learnscope.storage.run_directory import open_run

COMMAND_NAMES = ["index", "ekfac", "validate", "drift", "probe", "finetune", "audit"]
WRITE_ONCE_DIRECTORIES = ("shards", "retrains", "checkpoints")


@pytest.fixture(scope="module")
def process_context():
    """Return a multiprocessing context whose fork server has finished importing `preload`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preload"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(commands.__file__).parent), prepend=os.pathsep)
        forkserver.ensure_running()
    child = context.Process()
    child.start()
    child.join()
    return context


def get_modification_times(directory):
    paths = (path for name in WRITE_ONCE_DIRECTORIES for path in (directory / name).rglob("*"))
    files = (path for path in paths if path.is_file() and PARTIAL_PREFIX not in str(path))
    return {file: file.stat().st_mtime_ns for file in files}


@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_command_resumes_after_twenty_random_kills(
    name, inputs, get_expected_results, process_context, tmp_path
):
    def run_until_killed(output_directory, timeout):
        child = process_context.Process(target=run_command, args=(name, inputs, output_directory))
        child.start()
        start_time = time.perf_counter()
        child.join(timeout)
        child.kill()
        child.join()
        return child.exitcode == -signal.SIGKILL, time.perf_counter() - start_time

    expected = get_expected_results(name)
    rng, (_, duration) = random.Random(0), run_until_killed(tmp_path / "timed", None)
    kill_count, run_count, elapsed, times = 0, 0, 0, {}
    while kill_count < 20:
        output_directory = tmp_path / str(run_count)
        # A resumed run is shorter, and a timeout after its end would cost a run without a kill.
        timeout = rng.uniform(0.1, 1) * max(duration - elapsed, duration / 2)
        is_killed, seconds = run_until_killed(output_directory, timeout)
        kill_count, elapsed = kill_count + is_killed, elapsed + seconds
        if not is_killed:  # the machine's load may have changed since the timed run
            duration = min(duration, elapsed)
        assert times.items() <= get_modification_times(output_directory / name).items()
        times = get_modification_times(output_directory / name)
        if not is_killed or kill_count % 4 == 0:
            assert run_command(name, inputs, output_directory) == 0
            assert times.items() <= get_modification_times(output_directory / name).items()
            tiny.assert_close(read_results(name, output_directory), expected, 1e-4)
            run_count, elapsed, times = run_count + 1, 0, {}


@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_command_reports_full_disk_and_resumes(
    name, inputs, get_expected_results, tmp_path, monkeypatch, capsys
):
    allowed_writes = iter(range(6))

    def fsync(_):
        if next(allowed_writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert run_command(name, inputs, tmp_path) == 1
    assert "No space left" in capsys.readouterr().err
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))  # fails inside libraries' writers
    try:
        with capsys.disabled(), open(os.devnull, "w") as sink, monkeypatch.context() as patch:  # noqa: PTH123
            for stream in ("sys.stdout", "sys.stderr"):
                patch.setattr(stream, sink)
            run_command(name, inputs, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run_command(name, inputs, tmp_path) == 0
    tiny.assert_close(read_results(name, tmp_path), get_expected_results(name), 1e-4)


def generate_corrupt_copies(name, source, destination):
    """Copy `source` repeatedly, with one file of each type truncated or with a flipped bit."""
    rng, files_by_type = random.Random(0), {}
    for file in sorted((source / name).rglob("*")):
        if file.suffix in (".json", ".jsonl", ".arrow", ".safetensors", ".npy") and file.is_file():
            file_type = file.name if file.suffix == ".json" else file.name[:4] + file.suffix
            files_by_type[file.relative_to(source / name).parts[:-1][:1], file_type] = file
    for file in files_by_type.values():
        content = file.read_bytes()
        digits = [offset for offset, byte in enumerate(content) if byte in b"12345678"]
        offset = rng.choice(digits if "json" in file.suffix and digits else range(len(content)))
        flipped = bytearray(content)
        flipped[offset] ^= 1
        for corrupt_content in (content[:offset], flipped):
            shutil.rmtree(destination, ignore_errors=True)
            shutil.copytree(source, destination)
            (destination / file.relative_to(source)).write_bytes(corrupt_content)
            yield file


@pytest.mark.parametrize("name", ["index", "ekfac", "validate", "finetune", "audit"])
def test_command_recomputes_or_rejects_corrupt_files(name, inputs, tmp_path):
    source, copy, recovery_count = tmp_path / "source", tmp_path / "copy", 0
    assert run_command(name, inputs, source) == 0
    assert name != "audit" or any((source / "audit/blame/parts").iterdir())
    expected = read_results(name, source)

    def assert_results_match(file):
        actual = read_results(name, copy)
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-7, err_msg=str(file))

    if name == "finetune":  # simulate a kill, so that the rerun loads the previous checkpoint
        shutil.rmtree(max((source / name / "checkpoints").iterdir()))
    for file in generate_corrupt_copies(name, source, copy):
        if name == "index":  # search the corrupt index before it is rebuilt
            with contextlib.suppress(LearnscopeError):
                assert_results_match(file)
        if run_command(name, inputs, copy) == 0:
            assert_results_match(file)
            recovery_count += 1
    assert recovery_count >= 4


@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_command_rejects_locked_output_directory(name, inputs, process_context, tmp_path):
    with open_run(tmp_path / name, build_arguments(name, inputs, tmp_path)[0]):
        with process_context.Pool(1) as pool:
            assert pool.apply(run_command, (name, inputs, tmp_path)) == 1
        assert [file.name for file in (tmp_path / name).iterdir()] == [".learnscope.lock"]
