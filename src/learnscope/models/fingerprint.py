"""Hashes of everything that determines the function that a model computes.

A fingerprint is `WEIGHTS+CONFIGURATION`. It does not depend on where the files are, on whether
the model is live or saved, or on options that a later library version adds with a default.
"""

import inspect
import json
from contextlib import suppress
from typing import Any

import xxhash
from torch import Tensor, nn

from learnscope.storage.serialization import to_json

# Provenance, output selection and initialization: none of these affects the logits.
_IGNORED_CONFIG_KEYS = {
    *("architectures", "auto_map", "model_type", "transformers_version", "name_or_path"),
    *("dtype", "torch_dtype", "use_cache", "return_dict", "gradient_checkpointing", "label2id"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "initializer_range"),
    *("bos_token_id", "eos_token_id", "problem_type"),
}
# The targets and the initialization are determined by the weights digest.
_IGNORED_ADAPTER_KEYS = {
    *("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "runtime_config"),
    *("inference_mode", "task_type", "init_lora_weights", "fan_in_fan_out", "modules_to_save"),
    *("target_modules", "target_parameters", "exclude_modules"),
}
_FRAMEWORK_PACKAGES = ("torch.", "transformers.", "peft.", "learnscope.")
_PROBE_TEXTS = (" A probe,  <unk>\n", "é 1")


def compute_fingerprint(kind: str, module: nn.Module, tokenizer: Any, task: Any = None) -> str:
    configuration = {
        "config": _describe_config(module),
        "adapters": _describe_adapters(module),
        "tokenizer": tokenizer and _describe_tokenizer(tokenizer),
        "code": task and [_describe_object(item) for item in (task, *module.modules())],
    }
    serialized = json.dumps(json.loads(to_json(configuration)), sort_keys=True)
    configuration_digest = xxhash.xxh3_64_hexdigest(serialized.encode())
    return f"{_compute_weights_digest(kind, module, tokenizer)}+{configuration_digest}"


def _compute_weights_digest(kind: str, module: nn.Module, tokenizer: Any) -> str:
    """Hash the tensors, the vocabulary and the chat template. Stored work depends on the layout."""
    hasher = xxhash.xxh3_128(kind.encode())
    for tensor in module.state_dict().values():
        if isinstance(tensor, Tensor):
            tensor_hasher = xxhash.xxh3_128()
            for chunk in tensor.detach().reshape(-1).split(1 << 24):
                tensor_hasher.update(chunk.float().cpu().contiguous().numpy().data)
            hasher.update(tensor_hasher.digest())
    if tokenizer is not None:
        hasher.update(ascii(sorted(tokenizer.get_vocab().items())).encode())
        hasher.update(ascii(tokenizer.chat_template).encode())
    return hasher.hexdigest()


def _describe_config(module: Any) -> dict[str, Any] | None:
    config = getattr(module, "config", None)
    if config is None or not hasattr(config, "get_text_config"):
        return None
    text_config = config.get_text_config()
    description = _get_overrides(text_config, _IGNORED_CONFIG_KEYS)
    description["model_type"] = text_config.model_type
    if config.problem_type not in (None, "single_label_classification"):
        description["problem_type"] = config.problem_type
    return description | {"id2label": config.id2label}


def _describe_adapters(module: Any) -> list[Any]:
    configs = getattr(module, "peft_config", None) or {}
    names = list(configs)
    # A live adapter can be switched, disabled or rescaled without a change to its config.
    layer_states = [
        [
            [names.index(name) for name in layer.active_adapters if name in names],
            layer.disable_adapters,
            _get_scalings(layer),
        ]
        for layer in module.modules()
        if names and hasattr(layer, "adapter_layer_names") and hasattr(layer, "active_adapters")
    ]
    return [[_get_overrides(c, _IGNORED_ADAPTER_KEYS) for c in configs.values()], layer_states]


def _get_scalings(layer: nn.Module) -> list[float]:
    scalings = vars(layer).get("scaling")
    return list(scalings.values()) if isinstance(scalings, dict) else []


def _get_overrides(config: Any, ignored_keys: set[str]) -> dict[str, Any]:
    """Return the entries of `config` that differ from the defaults of its class."""
    has_defaults = not getattr(config, "has_no_defaults_at_init", False)
    defaults = type(config)().to_dict() if has_defaults else {}
    return {
        key: _normalize(value)
        for key, value in config.to_dict().items()
        if key not in ignored_keys and not key.startswith("_") and value != defaults.get(key)
    }


def _normalize(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _normalize(item) for key, item in value.items() if item is not None}
    return sorted(value) if isinstance(value, set) else value


def _describe_tokenizer(tokenizer: Any) -> dict[str, Any]:
    added_tokens = {
        token_id: [token.content, token.lstrip, token.rstrip, token.single_word, token.normalized]
        for token_id, token in tokenizer.added_tokens_decoder.items()
    }
    description = {
        "added_tokens": added_tokens,
        "special_tokens": [tokenizer.bos_token, tokenizer.eos_token, tokenizer.mask_token],
        "split_special_tokens": tokenizer.split_special_tokens,
        # Equivalent post-processors have different serializations, so their output is hashed.
        "encodings": [
            dict(tokenizer(*texts, return_offsets_mapping=tokenizer.is_fast, verbose=False))
            for texts in (_PROBE_TEXTS[:1], _PROBE_TEXTS)
        ],
    }
    for encoding in description["encodings"]:
        encoding.pop("attention_mask", None)
    if tokenizer.is_fast:
        for name in ("normalizer", "pre_tokenizer", "model"):
            component = getattr(tokenizer.backend_tokenizer, name)
            state = {} if component is None else json.loads(component.__getstate__())
            description[name] = {key: value for key, value in state.items() if value}
        if isinstance(description["model"].get("vocab"), dict):  # the weights digest covers it
            del description["model"]["vocab"]
    return description


def _describe_object(item: Any) -> list[Any]:
    """Describe a task or a submodule by its options and, if it is the user's, its source code."""
    if type(item).__module__.startswith(_FRAMEWORK_PACKAGES):
        return [type(item).__name__, item.extra_repr() if isinstance(item, nn.Module) else ""]
    # Integer attributes are omitted: they are usually counters, or sizes that the weights imply.
    options = {
        name: value
        for name, value in getattr(item, "__dict__", {}).items()
        if isinstance(value, float | str | bool) and name != "training" and name[0] != "_"
    }
    sources = []
    for name in ("forward", "logits", "loss"):
        with suppress(AttributeError, OSError, TypeError):
            sources.append(inspect.getsource(getattr(item, name)).split())
    return [options, sources]
