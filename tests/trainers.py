"""Tiny runs of TRL's trainers, and rows in the formats that they read."""

import datasets
import peft
import torch
import transformers as hf
import trl

import tiny

TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% if style is defined %}{{ style }}{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
    "{% if m.reasoning_content %}[{{ m.reasoning_content }}]{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}({{ call.function | tojson }}){% endfor %}<|end|>"
    "{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
PROMPTS, CHOSEN, REJECTED = (tiny.generate_sentences(8, seed, 6) for seed in (1, 2, 3))
TOOLS = [{"type": "function", "function": {"name": "run"}}]
CALLS = [{"type": "function", "function": {"name": "run", "arguments": {"a": "far"}}}]


def build_turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def build_rows(shape):
    def build_row(prompt, chosen, rejected, index):
        user = [build_turn("user", prompt)]
        better, worse = ([build_turn("assistant", text)] for text in (chosen, rejected))
        call = [build_turn("assistant", "", tool_calls=CALLS, reasoning_content=rejected)]
        return {
            "text": {"text": prompt},
            "custom text": {"body": prompt, "text": "unused"},
            "completion": {"prompt": prompt, "completion": f" {chosen}"},
            "chat completion": {"prompt": user, "completion": better},
            "messages": {"messages": user + better + user + worse},
            "template variables": {
                "messages": user + better,
                "chat_template_kwargs": {"style": "red"},
            },
            "tools": {
                "messages": [*user, *call, build_turn("tool", "sky"), *better],
                "tools": TOOLS,
            },
            "only a call": {"prompt": user, "completion": call, "tools": TOOLS},
            "pair": {"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {rejected}"},
            "implicit pair": {"chosen": f"{prompt} {chosen}", "rejected": f"{prompt} {rejected}"},
            "chat pair": {"prompt": user, "chosen": better, "rejected": worse},
            "implicit chat pair": {"chosen": user + better, "rejected": user + worse},
            "margin": {"chosen": user + better, "rejected": user + worse, "margin": index / 4},
            "label": {"prompt": prompt, "completion": f" {chosen}", "label": index % 2 == 0},
            "chat label": {"prompt": user, "completion": better, "label": index % 3 == 0},
            "prompt": {"prompt": user},
        }[shape]

    return [*map(build_row, PROMPTS, CHOSEN, REJECTED, range(len(PROMPTS)))]


def build_tokenizer():
    tokenizer = tiny.build_tokenizer("bos")
    tokenizer.chat_template = TEMPLATE
    tokenizer.add_special_tokens({"eos_token": "<|end|>", "extra_special_tokens": ["<|start|>"]})
    return tokenizer


def save_base(directory):
    module = tiny.build_module("llama", max_position_embeddings=512, eos_token_id=5)
    module.save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return directory


def generate_rollouts(prompts, trainer):
    """Return scripted completions, whose text tokenizes to the same ids again."""
    tokenizer, texts = trainer.processing_class, CHOSEN + REJECTED
    indices = torch.randint(len(texts), [len(prompts)]).tolist()
    ids = [
        [*tokenizer.encode(texts[i], add_special_tokens=False), tokenizer.eos_token_id]
        for i in indices
    ]
    return {
        "prompt_ids": tokenizer.apply_chat_template(prompts, add_generation_prompt=True)[
            "input_ids"
        ],
        "completion_ids": [row[: trainer.args.max_completion_length] for row in ids],
        "logprobs": None,
    }


def score_length(completions, **_):
    return [float(len(completion[0]["content"])) for completion in completions]


def train(name, base, rows, output_directory, lora=False, callbacks=None, **arguments):
    """Train with `trl.<name>Trainer`, save the model, and return the trainer."""
    defaults = {
        "max_steps": 3,
        "learning_rate": 3e-3,
        "per_device_train_batch_size": 4,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    options = {
        "train_dataset": datasets.Dataset.from_list(rows, on_mixed_types="use_json"),
        "callbacks": callbacks,
    }
    if name == "GRPO":
        defaults |= {"num_generations": 4, "log_completions": True, "logging_steps": 1}
        options |= {"reward_funcs": score_length, "rollout_func": generate_rollouts}
    if lora:
        task_type = "SEQ_CLS" if name == "Reward" else "CAUSAL_LM"
        options["peft_config"] = peft.LoraConfig(
            r=4, target_modules="all-linear", task_type=task_type
        )
    hf.set_seed(0)
    config = getattr(trl, f"{name}Config")(str(output_directory), **defaults | arguments)
    trainer = getattr(trl, f"{name}Trainer")(str(base), args=config, **options)
    trainer.train()
    trainer.save_model()
    return trainer
