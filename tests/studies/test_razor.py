import gzip
import hashlib
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import yaml

from learnscope import LearnscopeError, run_study, stats
from learnscope.studies.razor import mnist, tasks

SMALL_OPTIONS = {"train_images": 512, "test_images": 200, "probe_images": 64, "workers": 1}
SMALL_OPTIONS |= {"lrs": [1e-4, 1e-3], "schedules": ["cosine"], "epochs": [1]}


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serve synthetic images in MNIST's format on the loopback address."""
    root, rng = tmp_path / "mirror", np.random.default_rng(0)
    labels = np.arange(600, dtype=np.uint8) % 10
    for dataset, digests in mnist.SHA256.items():
        (root / dataset).mkdir(parents=True)
        for split in ("train", "t10k"):
            class_patterns = rng.integers(0, 128, (10, 784), np.uint8)
            pixels = class_patterns[labels] + rng.integers(0, 99, (600, 784), np.uint8)
            for name, suffix, content in (
                (f"{split}-images", "idx3-ubyte.gz", bytes(16) + pixels.tobytes()),
                (f"{split}-labels", "idx1-ubyte.gz", bytes(8) + labels.tobytes()),
            ):
                (root / dataset / f"{name}-{suffix}").write_bytes(gzip.compress(content))
                monkeypatch.setitem(digests, name, hashlib.sha256(content).hexdigest())
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in mnist.MIRRORS:
        monkeypatch.setitem(mnist.MIRRORS, name, f"http://127.0.0.1:{server.server_port}/{name}/")
    monkeypatch.delenv("LEARNSCOPE_DATA", raising=False)
    monkeypatch.setattr("pooch.os_cache", lambda _: tmp_path / "cache")
    tasks.load_task_data.cache_clear()
    yield root
    tasks.load_task_data.cache_clear()
    server.shutdown()
    server.server_close()


def test_load_images_verifies_download_checksums(mirror):
    assert mnist.load_images("mnist", train=True)[0].shape == (600, 784)
    (mirror / "mnist/t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(b"other"))
    with pytest.raises(LearnscopeError, match="fails its checksum"):
        mnist.load_images("mnist", train=False)


def test_sweep_resumes_and_writes_all_outputs(mirror, tmp_path):
    out = tmp_path / "out"

    def get_run_mtimes():
        return {path.name: path.stat().st_mtime_ns for path in out.glob("runs/*.json")}

    run_study("razor", out, only="finetune", methods=["grpo"], **SMALL_OPTIONS)
    grpo_mtimes = get_run_mtimes()
    assert len(grpo_mtimes) == 2
    results = run_study("razor", out, **SMALL_OPTIONS).results
    all_mtimes = get_run_mtimes()
    assert grpo_mtimes.items() < all_mtimes.items()
    assert len(all_mtimes) == results["runs"] == 10
    assert results["checkpoints"] == 40
    assert len(list((out / "figures").iterdir())) == 6
    assert len(json.loads((out / "trajectories.json").read_text())[0]["cknna_both"]) == 4
    assert run_study("razor", out, only="plots").results["predictors"] == results["predictors"]
    with pytest.raises(LearnscopeError, match="other settings"):
        run_study("razor", out, **SMALL_OPTIONS | {"seed": 1})
    assert run_study("razor", out, **SMALL_OPTIONS).results["predictors"] == results["predictors"]
    assert get_run_mtimes() == all_mtimes


def test_example_sweep_config_logs_to_wandb_offline(mirror, tmp_path, monkeypatch, cli):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_X_DISABLE_MACHINE_INFO", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    monkeypatch.chdir(tmp_path)
    example = yaml.safe_load((Path(__file__).parents[2] / "examples/razor-sweep.yaml").read_text())
    flags = [f"--{name}={choices['values'][0]}" for name, choices in example["parameters"].items()]
    (run,) = cli(*example["command"][1:-1], *flags, "--json")["runs"]
    assert example["metric"]["name"] in run
    (log_path,) = tmp_path.glob("out/**/offline-run-*/*.wandb")
    assert b"forward_kl_new" in log_path.read_bytes()


def test_pretraining_reaches_expected_accuracy_on_real_images(get_external_data_path, tmp_path):
    get_external_data_path("fashion-mnist")
    (base,) = run_study("razor", tmp_path, only="pretrain").results["runs"]
    assert (base["accuracy_new"], base["accuracy_old"]) == pytest.approx((0.865, 0.748), abs=0.05)


def test_quadratic_r_squared_matches_polyfit():
    x = np.linspace(0, 1, 200)
    y = x**2 + np.random.default_rng(0).normal(0, 0.1, 200)
    estimate = stats.estimate_quadratic_r_squared(x, y, np.arange(200) % 40)
    assert estimate.value == pytest.approx(
        1 - np.var(y - np.polyval(np.polyfit(x, y, 2), x)) / y.var()
    )
    assert estimate.low < estimate.value < estimate.high
