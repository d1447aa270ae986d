"""Loads a full transformers checkpoint exactly as it was saved, without running Hub code."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NoReturn
from unittest.mock import patch

import torch

from learnscope.errors import LearnscopeError
from learnscope.models.architectures import (
    get_wrapper_class_name,
    infer_kind_from_config,
    is_image_classifier,
)
from learnscope.models.location import ModelLocation

_AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "classifier": "AutoModelForSequenceClassification",
    "image": "AutoModelForImageClassification",
}
# Saved tensors that cannot affect the logits on text: other heads, other modalities, and buffers
# that earlier versions of transformers stored.
_IRRELEVANT_TENSORS = re.compile(
    r"(^|\.)(pooler|seq_relationship|v_head|mtp|visual|multi_modal_projector)\.|vision|audio"
    r"|(position_ids|inv_freq|masked_bias|\.(attn|attention)\.bias)$"
)
_DEQUANTIZED_METHODS = ("fp8", "mxfp8", "mxfp4")
# These run on their own packages. The other methods download kernels during the forward pass.
_NATIVE_METHODS = ("bitsandbytes", "gptq", "awq", "compressed-tensors", "hqq", "quanto", "torchao")


def load_checkpoint(
    location: ModelLocation, device_map: str, labels: Sequence[str] = (), multimodal: bool = False
) -> tuple[Any, set[str]]:
    """Return the module in fp32, and the names of the head's newly initialized parameters.

    Args:
        labels: Class names, to replace the checkpoint's head by a classification head.
        multimodal: Load a multimodal checkpoint whole, even if it has a text-only class.
    """
    import transformers

    options = {"revision": location.revision, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(location.name, **options)
    kind: str | None = "classifier" if labels else infer_kind_from_config(config)
    kind = "image" if is_image_classifier(config) else kind
    if kind is None:
        raise LearnscopeError(
            f"{location.name} is a {(config.architectures or [config.model_type])[0]}. By name, "
            "learnscope loads language models, and classifiers of text or images. "
            "Pass any other model from Python, with a `task`."
        )
    if labels:
        config.id2label = dict(enumerate(labels))
        config.label2id = {name: index for index, name in enumerate(labels)}
    class_name, wrapper_name = _AUTO_CLASSES[kind], get_wrapper_class_name(config)
    has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if kind == "causal" and wrapper_name and (multimodal or not has_text_class):
        class_name = wrapper_name
    _select_builtin_kernels(config, location)
    # Some constructors download a kernel regardless of `use_kernels`.
    kernel_loader = "transformers.integrations.hub_kernels.get_kernel_hub"
    with patch(kernel_loader, _refuse_hub_kernel, create=True):
        module, report = getattr(transformers, class_name).from_pretrained(
            location.name,
            config=config,
            dtype=torch.float32,
            device_map=device_map,
            use_safetensors=True,
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # reported below, by name
            **options,
        )
    if any(parameter.is_meta for parameter in module.parameters()):
        raise LearnscopeError(f"{location.name} does not fit on these GPUs in fp32. Use more GPUs.")
    if not getattr(module, "is_quantized", False):
        module.float()  # dequantized weights arrive in bf16
    initialized = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    _require_exact_load(location, module, initialized, report["unexpected_keys"], bool(labels))
    return module, initialized


def _select_builtin_kernels(config: Any, location: ModelLocation) -> None:
    if config._attn_implementation not in ("eager", "sdpa"):
        config._attn_implementation = None
    config._experts_implementation = None
    if quantization := getattr(config, "quantization_config", None):
        method = quantization.get("quant_method", "bitsandbytes")
        if method in _DEQUANTIZED_METHODS:
            quantization["dequantize"] = True
        elif method not in _NATIVE_METHODS:
            raise LearnscopeError(
                f"{location.name} is quantized with {method}, which runs kernels from the Hub. "
                "Use a dequantized copy."
            )


def _refuse_hub_kernel(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise FileNotFoundError(f"it needs the Hub kernel {name}, and learnscope runs no Hub code")


def _require_exact_load(
    location: ModelLocation,
    module: Any,
    initialized: Collection[str],
    unused: Collection[str],
    replaces_head: bool,
) -> None:
    backbone = f"{module.base_model_prefix}."

    def is_required(name: str) -> bool:
        return not replaces_head or (name.startswith(backbone) and ".pooler." not in name)

    if missing := [name for name in initialized if is_required(name)]:
        raise LearnscopeError(
            f"{location.name} has no weights of the right shape for {min(missing)}, which would "
            "be random. Use a checkpoint that matches its config.json and has its output head."
        )
    if unexpected := [n for n in unused if is_required(n) and not _IRRELEVANT_TENSORS.search(n)]:
        raise LearnscopeError(
            f"{location.name} stores {len(unexpected)} tensors that {type(module).__name__} does "
            f"not use, such as {min(unexpected)}. Check that config.json belongs to these weights."
        )
