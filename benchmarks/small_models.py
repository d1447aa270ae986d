"""Models small enough to retrain a hundred times on two cores."""

from pathlib import Path

import torch
from torch import nn

from harness import get_data_path, get_work_directory


def build_mnist_mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 128), nn.GELU(), nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 10)
    )


def read_wikitext_chunks(path: Path, word_count: int = 24) -> list[str]:
    words = [word for word in path.read_text().split() if word != "<unk>"]
    return [
        " ".join(words[start : start + word_count])
        for start in range(0, len(words) - word_count, word_count)
    ]


def train_small_language_model() -> Path:
    """Pretrain a two-layer GPT-NeoX of 230,000 weights on WikiText's validation text."""
    import transformers as hf
    from tokenizers import ByteLevelBPETokenizer

    from learnscope import finetune

    directory = get_work_directory("small-language-model")
    if not (directory / "results.json").exists():
        chunks = read_wikitext_chunks(get_data_path("wikitext2/valid.txt"))
        bpe = ByteLevelBPETokenizer()
        bpe.train_from_iterator(chunks, 1024, special_tokens=["</s>"], show_progress=False)
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, pad_token="</s>")
        sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}
        config = hf.GPTNeoXConfig(vocab_size=1024, num_attention_heads=4, **sizes)
        torch.manual_seed(0)
        options = {"epochs": 1, "lr": 3e-3, "batch_size": 32, "precision": "fp32"}
        finetune(
            hf.GPTNeoXForCausalLM(config), chunks[:2000], directory, tokenizer=tokenizer, **options
        )
    return directory
