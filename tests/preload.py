"""Preloaded by the fork server, so that its children skip imports and one-time initialization."""

import gc
import io
import os
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import commands

# Thread pools do not survive a fork, so the warm-up must not start any.
os.environ["TOKENIZERS_PARALLELISM"] = "false"
torch.set_num_threads(1)
with TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
    inputs = commands.write_inputs(Path(directory))
    for name in ("audit", "validate"):
        commands.run_command(name, inputs, inputs)
gc.freeze()  # a full collection in a child would copy every page
