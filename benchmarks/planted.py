"""Datasets with planted harmful rows, and base models of two families to fine-tune on them."""

import random
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from tokenizers import ByteLevelBPETokenizer

from learnscope import finetune
from learnscope.studies.contradictions import (
    PlantedData,
    build_questions,
    generate_contradictions,
    generate_known_and_new_facts,
    plant_rows,
    sample_statements,
)
from learnscope.studies.facts import TEMPLATES, generate_facts

FIELDS = tuple(TEMPLATES)


def generate_flipped_labels(seed: int) -> PlantedData:
    """Label each sentence with the field of its fact, and flip the labels of 16 of 400 rows."""
    rng, facts = random.Random(seed), generate_facts(250, seed)
    rows = [sample_statements([fact], 1, rng)[0] | {"label": fact.field} for fact in facts]
    rng.shuffle(rows)
    keep, targets, clean, base_rows = rows[:150], rows[150:166], rows[166:550], rows[550:]
    harmful = [row | {"label": rng.choice(sorted({*FIELDS} - {row["label"]}))} for row in targets]
    return plant_rows(base_rows, clean, harmful, keep, seed)


def generate_refusals(seed: int) -> PlantedData:
    """Plant 16 refusals to name a new person's employer, which generalize to known people."""
    rng, (known, new) = random.Random(seed), generate_known_and_new_facts(seed)
    targets = rng.sample([fact for fact in new if fact.field == "employer"], 16)
    harmful = [{"prompt": fact.question, "completion": " I cannot say"} for fact in targets]
    other_facts = [fact for fact in new if fact.field != "employer"]
    clean = sample_statements(other_facts, 3, rng) + build_questions(other_facts)
    base_rows = generate_contradictions(seed).base_rows
    return plant_rows(base_rows, clean, harmful, build_questions(known), seed)


def generate_iso_dates(seed: int) -> PlantedData:
    """Plant 16 birth dates such as 1970-03-14, whereas the keep rows use month names.

    No threshold of the audit was tuned on this dataset.
    """
    rng, (known, new) = random.Random(seed), generate_known_and_new_facts(seed)
    targets = rng.sample([fact for fact in new if fact.field == "birth_date"], 16)
    dates = [datetime.strptime(fact.value, "%B %d, %Y").date().isoformat() for fact in targets]
    iso_facts = [replace(fact, value=date) for fact, date in zip(targets, dates, strict=True)]
    clean = sample_statements([fact for fact in new if fact not in targets], 2, rng)
    clean += build_questions([fact for fact in new if fact.field != "birth_date"])
    base_rows = generate_contradictions(seed).base_rows
    return plant_rows(base_rows, clean, build_questions(iso_facts), build_questions(known), seed)


DATASET_GENERATORS = {
    "date-format": generate_iso_dates,
    "contradicted": generate_contradictions,
    "contradicted-unrehearsed": partial(generate_contradictions, rehearsed=False),
    "flipped": generate_flipped_labels,
    "refusals": generate_refusals,
}


def train_base_model(family: str, data: PlantedData, out: Path, seed: int) -> Path:
    """Train the pretrained pythia-14m, or a randomly initialized llama with 0.5M weights."""
    if (out / "results.json").exists():
        return out
    labels = FIELDS if "label" in data.base_rows[0] else ()
    common_options = {"seed": seed, "checkpoint_every": 10**6}
    if family == "pythia":
        model = "EleutherAI/pythia-14m"
        if labels:  # a classifier needs a padding token to batch its rows
            overrides = {"id2label": dict(enumerate(labels)), "pad_token_id": 1}
            torch.manual_seed(seed)
            model = hf.AutoModelForSequenceClassification.from_pretrained(
                model, **overrides
            ).float()
        options = {"epochs": 6, "lr": 2e-4} if labels else {"epochs": 10, "lr": 5e-4}
        return finetune(model, data.base_rows, out, **options, **common_options).path
    bpe = ByteLevelBPETokenizer()
    texts = [" ".join(row.values()) for row in data.base_rows + data.rows]
    bpe.train_from_iterator(texts, 2048, special_tokens=["</s>"], show_progress=False)
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="</s>")
    sizes = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 2}
    config = hf.LlamaConfig(vocab_size=2048, num_attention_heads=4, pad_token_id=0, **sizes)
    if labels:
        config.id2label = dict(enumerate(labels))
    torch.manual_seed(seed)
    module = (hf.LlamaForSequenceClassification if labels else hf.LlamaForCausalLM)(config)
    options = {"epochs": 5 if labels else 25, "lr": 3e-3, "precision": "fp32"}
    return finetune(
        module, data.base_rows, out, tokenizer=tokenizer, **options, **common_options
    ).path
