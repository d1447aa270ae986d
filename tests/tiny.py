"""Tiny random models, and unoptimized computations that the fast paths are compared with."""

import json
import random
import string
from functools import cache
from itertools import islice

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch import nn
from torch.nn import functional as F

from learnscope.data.examples import IGNORE_INDEX
from learnscope.objectives.encoding import RowEncoder
from learnscope.settings.base import ReadSettings

READ = ReadSettings()
CHAT = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n"
    "{% endfor %}"
)
WORDS = "the cat dog sat on a mat ran far end blue red sky sea is was big small and pizza".split()  # noqa: SIM905


def generate_sentences(count, seed=0, max_words=12):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(3, max_words))) for _ in range(count)]


@cache
def _train_bpe():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<s>", "<pad>", "</s>", "<mask>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    backend.train_from_iterator([*generate_sentences(300), string.printable], trainer)
    return backend.to_str()


def build_tokenizer(special_tokens=None, chat=False):
    """Build a tokenizer that adds `special_tokens`: None, "bos", or "both" for an encoder."""
    backend = Tokenizer.from_str(_train_bpe())
    if special_tokens:
        single = "<s> $A" if special_tokens == "bos" else "<s> $A </s>"
        backend.post_processor = processors.TemplateProcessing(
            single=single, pair=f"{single} $B:1 </s>:1", special_tokens=[("<s>", 0), ("</s>", 2)]
        )
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        mask_token="<mask>",
    )
    tokenizer.chat_template = CHAT if chat else None
    return tokenizer


CAUSAL = {
    "gpt2": {},
    "gpt_neox": {},
    "llama": {"num_key_value_heads": 2},
    "qwen2": {"num_key_value_heads": 2},
    "phi": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "gemma2": {"num_key_value_heads": 2, "head_dim": 8},
    "cohere": {},
    "granite": {"logits_scaling": 4.0},
}


def build_module(family="gpt2", seed=0, head=None, **overrides):
    """Build the language model of `family`, or with `head="classifier"` its classifier."""
    sizes = {
        "vocab_size": 320,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 64,
        "initializer_range": 0.1,
        "pad_token_id": 1,
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    config = hf.AutoConfig.for_model(family, **(sizes | CAUSAL.get(family, {}) | overrides))
    auto_class = hf.AutoModelForMaskedLM if "bert" in family else hf.AutoModelForCausalLM
    torch.manual_seed(seed)
    module = (hf.AutoModelForSequenceClassification if head else auto_class).from_config(config)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(0, 0.1)
    return module.eval()


def build_t5(seed=0):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = hf.T5Config(
        vocab_size=320, pad_token_id=1, eos_token_id=2, decoder_start_token_id=1, **sizes
    )
    torch.manual_seed(seed)
    return hf.T5ForConditionalGeneration(config).eval()


def build_family_tokenizer(family):
    return build_tokenizer("both" if "bert" in family else None)


def save_model(directory, family="gpt2", **options):
    build_module(family, **options).save_pretrained(directory)
    build_family_tokenizer(family).save_pretrained(directory)
    return directory


def build_mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(20, 24), nn.ReLU(inplace=True), nn.Linear(24, 3, bias=False))


def generate_points(count, shape=(20,), seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(shape, generator=generator), row % 3) for row in range(count)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def encode(model, records, settings=READ):
    return RowEncoder(model, settings).encode(records)


def compute_plain_loss(model, example):
    """Return one row's loss from the module's logits, without batching or fused kernels."""
    total = 0
    for segment in example.segments:
        if model.kind == "custom":
            inputs, target = segment.inputs
            total += F.cross_entropy(model.module(inputs[None]), torch.tensor([target]))
            continue
        token_types = {}
        if segment.token_types is not None:
            token_types["token_type_ids"] = torch.tensor(segment.token_types)[None]
        inputs = {"input_ids": torch.tensor(segment.inputs)[None]}
        if segment.source is not None:  # transformers derives the decoder's inputs from `labels`
            inputs = {
                "input_ids": torch.tensor(segment.source)[None],
                "labels": torch.tensor(segment.targets)[None],
            }
        logits = model.module(**inputs, **token_types).logits[0]
        targets = torch.tensor(segment.targets)
        total += segment.weight * F.cross_entropy(
            logits, targets, ignore_index=IGNORE_INDEX, reduction="sum"
        )
    return total


def compute_plain_gradient(layer, loss):
    """Return a layer's `[outputs, inputs + bias]` gradient, by autograd on its parameters."""
    gradients = torch.autograd.grad(
        loss, layer.parameters, retain_graph=True, materialize_grads=True
    )
    return layer.join_parameters(*gradients)


def compute_plain_sketches(sketcher, examples):
    """Return `[examples, layers, p * p]`, from one autograd call for each example."""
    layers = sketcher.capture.layers
    for layer in layers:
        layer.module.requires_grad_()
    parameters = [parameter for layer in layers for parameter in layer.parameters]
    rows = []
    for example in examples:
        loss = compute_plain_loss(sketcher.capture.model, example)
        gradients = iter(torch.autograd.grad(loss, parameters, materialize_grads=True))
        matrices = (x.join_parameters(*islice(gradients, len(x.parameters))) for x in layers)
        pairs = zip(sketcher.projections, matrices, strict=True)
        rows.append(torch.stack([p.outputs @ matrix @ p.inputs.T for p, matrix in pairs]))
    return torch.stack(rows).flatten(2)


def assert_close(actual, expected, tolerance=1e-4):
    """Assert equality within `tolerance` times the largest magnitude in `expected`."""
    actual, expected = (
        v.double() if torch.is_tensor(v) else torch.tensor(v).double() for v in (actual, expected)
    )
    assert expected.abs().max() > 0
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=tolerance * expected.abs().max().item()
    )


def snapshot_module(module):
    """Return the state of a caller's module that no function may change."""
    return (
        [(n, p.requires_grad, p.dtype, p.grad is None, p.double().sum().item())
         for n, p in module.named_parameters()],
        [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks), "forward" in vars(m))
         for m in module.modules()],
    )  # fmt: skip
