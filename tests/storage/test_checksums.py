"""Replaced weights and files without their checksums raise an error that names the file."""

import json
import shutil

import pyarrow as pa
import pytest
from safetensors.torch import load_file, save_file

from fixtures import make
from learnscope import LearnscopeError, build_index, finetune, load_model, open_index
from learnscope.models.checksums import CHECKSUMS_FILE, verify_checksums
from learnscope.storage.stages import run_json_stage

ROWS = make.ROWS


def remove_checksum(path):
    record = json.loads(path.read_text())
    del record["checksum"]
    path.write_text(json.dumps(record))


@pytest.mark.parametrize("corruption", ["truncated", "swapped"])
@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_load_model_rejects_corrupt_final_model(tmp_path, corruption, has_checkpoints):
    run = finetune(make.MODEL, ROWS, tmp_path, **make.TRAINING_OPTIONS)
    expected = load_model(tmp_path).compute_fingerprint()
    content = (run.checkpoints[0] / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(
        content if corruption == "swapped" else content[:99]
    )
    if not has_checkpoints:
        shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(LearnscopeError, match=r"model\.safetensors does not match"):
        load_model(tmp_path)
    finetune(make.MODEL, ROWS, tmp_path, **make.TRAINING_OPTIONS)
    assert load_model(tmp_path).compute_fingerprint() == expected


def test_released_final_model_is_compared_with_last_checkpoint(tmp_path):
    directory = shutil.copytree(make.MODEL.parent / "release-2/lora", tmp_path / "lora")
    verify_checksums(directory)
    path = directory / "adapter_model.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(path).items()}, path)
    with pytest.raises(LearnscopeError, match=r"adapter_model\.safetensors does not match"):
        verify_checksums(directory)


def test_checkpoint_requires_checksums_file(tmp_path):
    checkpoint = finetune(make.MODEL, ROWS, tmp_path, **make.TRAINING_OPTIONS).checkpoints[-1]
    (checkpoint / CHECKSUMS_FILE).unlink()
    with pytest.raises(LearnscopeError, match=f"{CHECKSUMS_FILE} is missing"):
        load_model(checkpoint)


@pytest.mark.parametrize("name", ["run.json", "index.json", "projections.safetensors", "*.arrow"])
def test_index_files_require_checksums(tmp_path, name):
    directory = tmp_path / "index"
    build_index(make.load_unnamed_model(), ROWS, directory, projection_dim=4, gradient="content")
    (path,) = directory.rglob(name)
    if path.suffix == ".json":
        remove_checksum(path)
    elif path.suffix == ".safetensors":
        save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path)
    else:
        table = pa.ipc.open_file(path.read_bytes()).read_all()
        table = table.drop_columns("sketch_sum").replace_schema_metadata(None)
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    with pytest.raises(LearnscopeError, match=path.name):
        open_index(directory, make.load_unnamed_model()).search(ROWS[0], out=tmp_path / "search")


def test_stage_without_checksum_is_recomputed(tmp_path):
    assert run_json_stage(tmp_path / "stage", "key", lambda _: 1) == 1
    remove_checksum(tmp_path / "stage/stage.json")
    assert run_json_stage(tmp_path / "stage", "key", lambda _: 2) == 2
