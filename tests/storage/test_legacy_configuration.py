"""Version 0.1 did not fingerprint the configuration, so its stored results are recomputed once."""

import json
import shutil

import pytest

from fixtures.make import MODEL, ROWS, load_adapter
from learnscope import LearnscopeError, open_index, score_rows


def test_released_work_is_rejected_after_lora_alpha_changes(tmp_path):
    directory = shutil.copytree(MODEL.parent / "release-2", tmp_path / "stored")
    config_path = directory / "lora/adapter_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"lora_alpha": 8}))
    adapter = load_adapter(directory / "lora")
    with pytest.raises(LearnscopeError, match="adapter config"):
        open_index(directory / "lora-index", adapter).search("the cat")
    with pytest.raises(LearnscopeError, match="adapter config"):
        score_rows(adapter, ROWS, ROWS[:2], out=directory / "lora-scores")
