"""kronfluence's EK-FAC, run in the peers' environment.

Usage: peer_kronfluence.py MODEL DATA QUERIES OUT.npy fp32|bf16. MODEL is a causal language model,
or the weights of `build_mnist_mlp`. It uses its recommended damping and length-sorted rows.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from kronfluence.analyzer import Analyzer, prepare_model
from kronfluence.arguments import FactorArguments, ScoreArguments
from kronfluence.task import Task
from kronfluence.utils.common.factor_arguments import smart_low_precision_factor_arguments
from kronfluence.utils.common.score_arguments import all_low_precision_score_arguments
from kronfluence.utils.dataset import DataLoaderKwargs
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from small_models import build_mnist_mlp


def compute_summed_loss(logits: Tensor, labels: Tensor, sample: bool) -> Tensor:
    if sample:
        samples = torch.multinomial(logits.detach().float().softmax(-1), 1)[:, 0]
        labels = samples.where(labels >= 0, labels)
    return F.cross_entropy(logits, labels, reduction="sum")


class ImageTask(Task):
    def compute_train_loss(self, batch: Any, model: nn.Module, sample: bool = False) -> Tensor:
        return compute_summed_loss(model(batch[0]), batch[1], sample)

    def compute_measurement(self, batch: Any, model: nn.Module) -> Tensor:
        return self.compute_train_loss(batch, model)


class LanguageTask(ImageTask):
    def __init__(self, layers: list[str]) -> None:
        self.layers = layers

    def compute_train_loss(self, batch: Any, model: nn.Module, sample: bool = False) -> Tensor:
        logits = model(input_ids=batch.clamp(min=0), use_cache=False).logits
        return compute_summed_loss(logits[:, :-1].flatten(0, 1), batch[:, 1:].flatten(), sample)

    def get_influence_tracked_modules(self) -> list[str]:
        return self.layers

    def get_attention_mask(self, batch: Any) -> Tensor:
        return batch >= 0


def load_language_model(name: str) -> nn.Module:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for path, submodule in list(model.named_modules()):
        if type(submodule).__name__ == "Conv1D":  # kronfluence tracks nn.Linear only
            layer = nn.Linear(*submodule.weight.shape)
            layer.weight.data, layer.bias.data = (
                submodule.weight.data.T.contiguous(),
                submodule.bias.data,
            )
            model.set_submodule(path, layer)
    return model


def tokenize_rows(name: str, file: str) -> list[Tensor]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    lines = Path(file).read_text().splitlines()
    return [torch.tensor(tokenizer(json.loads(line)["text"]).input_ids) for line in lines]


def main(name: str, data: str, queries: str, out: str, precision: str) -> None:
    if name.endswith(".safetensors"):
        model, task, batch_size, loader = build_mnist_mlp(), ImageTask(), 256, DataLoaderKwargs()
        model.load_state_dict(load_file(name))
        files = [load_file(file) for file in (data, queries)]
        rows, query_rows = (list(zip(f["images"], f["labels"], strict=True)) for f in files)
        order = np.arange(len(rows))
    else:
        model = load_language_model(name)
        head = model.get_output_embeddings()
        layers = [n for n, m in model.named_modules() if isinstance(m, nn.Linear) and m is not head]
        rows, query_rows = tokenize_rows(name, data), tokenize_rows(name, queries)
        task, batch_size = LanguageTask(layers), max(1, 512 * len(rows) // sum(map(len, rows)))
        loader = DataLoaderKwargs(collate_fn=lambda items: pad_sequence(items, True, -100))
        order = np.argsort([len(row) for row in rows])
    rows = [rows[index] for index in order]
    factor_arguments, score_arguments = FactorArguments(), ScoreArguments()
    if precision == "bf16":
        factor_arguments = smart_low_precision_factor_arguments()
        score_arguments = all_low_precision_score_arguments()
    score_arguments.damping_factor = None  # a tenth of the mean eigenvalue
    # Accumulating all queries needs only one pass over the rows.
    score_arguments.query_gradient_accumulation_steps = -(-len(query_rows) // batch_size)
    with tempfile.TemporaryDirectory() as directory:
        analyzer = Analyzer("run", prepare_model(model, task), task, cpu=True, output_dir=directory)
        analyzer.set_dataloader_kwargs(loader)
        analyzer.fit_all_factors(
            "fit", rows, per_device_batch_size=batch_size, factor_args=factor_arguments
        )
        analyzer.compute_pairwise_scores(
            "scores",
            "fit",
            query_rows,
            rows,
            batch_size,
            per_device_train_batch_size=batch_size,
            score_args=score_arguments,
        )
        scores = analyzer.load_pairwise_scores("scores")["all_modules"].float().numpy()
    np.save(out, scores[:, np.argsort(order)])


if __name__ == "__main__":
    main(*sys.argv[1:])
