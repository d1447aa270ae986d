"""Which kind of model a transformers class or config describes."""

from typing import Any

from learnscope.data.tokenization import ModelKind
from learnscope.models.adapters import unwrap_peft_model


def infer_kind_from_config(config: Any) -> ModelKind | None:
    from transformers.models.auto import modeling_auto as auto

    class_name = (config.architectures or [""])[0]
    if kind := _infer_kind_from_class(class_name, config):
        return kind
    if config.is_encoder_decoder and not class_name.endswith("QuestionAnswering"):
        is_seq2seq = config.model_type in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        return "seq2seq" if is_seq2seq else None
    if class_name.endswith(("Classification", "QuestionAnswering")):
        return None
    if config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return "masked"
    return "causal" if config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else None


def infer_kind_from_module(module: Any) -> ModelKind | None:
    inner = unwrap_peft_model(module)
    if not hasattr(getattr(inner, "config", None), "get_text_config"):
        return None
    kinds = (
        _infer_kind_from_class(parent.__name__, inner.config) for parent in type(inner).__mro__
    )
    return next(filter(None, kinds), None)


def is_image_classifier(config: Any) -> bool:
    return (config.architectures or [""])[0].endswith("ForImageClassification")


def get_wrapper_class_name(config: Any) -> str | None:
    """Return the multimodal class that wraps this config's causal language model, if any."""
    from transformers.models.auto import modeling_auto as auto

    if config.is_encoder_decoder or config.get_text_config() is config:
        return None
    return auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(config.model_type)


def is_wrapper(module: Any) -> bool:
    config = getattr(unwrap_peft_model(module), "config", None)
    return hasattr(config, "get_text_config") and get_wrapper_class_name(config) is not None


def _infer_kind_from_class(class_name: str, config: Any) -> ModelKind | None:
    from transformers.models.auto import modeling_auto as auto

    if class_name.endswith("ForSequenceClassification"):
        return "classifier"
    if class_name.endswith("ForMaskedLM"):
        return "masked"
    if class_name == get_wrapper_class_name(config):
        return "causal"
    if class_name in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values():
        return "seq2seq"
    is_causal = class_name in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return "causal" if is_causal or class_name.endswith("ForCausalLM") else None
