"""Real `torchrun` processes on the loopback interface."""

import os
import socket
import subprocess
import sys

import commands
import tiny
from commands import build_arguments, read_results, run_command

DISTRIBUTED_COMMANDS = ["index", "ekfac", "cg", "unrolled", "validate", "drift", "probe"]


def start_torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, text=True)


def get_rendezvous_flags():
    with socket.socket() as free_socket:
        free_socket.bind(("127.0.0.1", 0))
        return "--master-addr", "127.0.0.1", "--master-port", free_socket.getsockname()[1]


def wait_for_stdout(process):
    try:
        stdout, stderr = process.communicate(timeout=200)
    finally:
        process.terminate()
    assert process.returncode == 0, stderr[-4000:]
    return stdout


def run_two_ranks(*arguments):
    wait_for_stdout(start_torchrun(*get_rendezvous_flags(), "--nproc-per-node", 2, *arguments))


def test_two_ranks_match_single_process(inputs, get_expected_results, tmp_path):
    run_two_ranks(commands.__file__, inputs, tmp_path, *DISTRIBUTED_COMMANDS)
    for name in DISTRIBUTED_COMMANDS:  # ranks sum their covariances in a different order
        tolerance = 2e-3 if name in ("ekfac", "cg") else 1e-5
        tiny.assert_close(read_results(name, tmp_path), get_expected_results(name), tolerance)


def test_two_nodes_compute_only_missing_units(inputs, get_expected_results, tmp_path):
    unit_directories = {"index": "shards", "ekfac": "parts", "validate": "retrains"}
    times = {}
    for name, directory in unit_directories.items():
        assert run_command(name, inputs, tmp_path) == 0
        files = sorted((tmp_path / name / directory).iterdir())
        for file in [*files[::2], tmp_path / name / "results.json"]:
            file.unlink()
        times |= {file: file.stat().st_mtime_ns for file in files[1::2]}
    flags = (*get_rendezvous_flags(), "--nnodes", 2)
    script = (commands.__file__, inputs, tmp_path, *unit_directories)
    nodes = [start_torchrun(*flags, "--node-rank", rank, *script) for rank in range(2)]
    rank_zero_stdout, rank_one_stdout = map(wait_for_stdout, nodes)
    assert rank_zero_stdout.count('"skipped"') == 2 and not rank_one_stdout
    assert len(times) > 5 and {file: file.stat().st_mtime_ns for file in times} == times
    for name in unit_directories:
        tiny.assert_close(read_results(name, tmp_path), get_expected_results(name), 1e-5)


def test_razor_sweep_on_two_ranks_matches_single_process(
    inputs, get_expected_results, get_external_data_path, tmp_path
):
    get_external_data_path("mnist"), get_external_data_path("fashion-mnist")
    expected = get_expected_results("razor")
    run_two_ranks("-m", "learnscope", "--", *build_arguments("razor", inputs, tmp_path))
    assert len(list((tmp_path / "razor/runs").glob("*.json"))) == 4
    tiny.assert_close(read_results("razor", tmp_path), expected, 1e-3)
