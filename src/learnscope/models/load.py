"""Loads models from Hub names, directories, PEFT adapters and live modules."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from learnscope.errors import LearnscopeError, summarize_error
from learnscope.models.adapters import (
    clone_without_adapter,
    is_adapter,
    modifies_base,
    unwrap_peft_model,
)
from learnscope.models.architectures import infer_kind_from_module, is_image_classifier, is_wrapper
from learnscope.models.base import ModelWrapper
from learnscope.models.checkpoint import load_checkpoint
from learnscope.models.checksums import verify_checksums
from learnscope.models.image import ImageClassifier
from learnscope.models.location import ModelLocation
from learnscope.models.saved_adapter import SavedAdapter, require_supported
from learnscope.models.seq2seq import EncoderDecoder
from learnscope.models.task import Task, TaskModel
from learnscope.models.text import Classifier, LanguageModel, TextModel
from learnscope.models.trainer_args import TRAINER_ARGS_FILE
from learnscope.progress import log
from learnscope.storage.migrations import describe_difference
from learnscope.storage.relocation import locate_input
from learnscope.storage.run_directory import RUN_FILE, read_run_record

ModelSource = str | os.PathLike[str] | nn.Module | ModelWrapper


def load_model(
    source: ModelSource,
    *,
    tokenizer: Any = None,
    task: Task | None = None,
    device: str | None = None,
    labels: Sequence[str] = (),
    base: ModelWrapper | None = None,
    multimodal: bool = False,
) -> ModelWrapper:
    """Load a model by name or directory, or wrap a live one, which stays on its device.

    Args:
        source: A Hub name, a directory with a model or a PEFT adapter, or an `nn.Module`.
        tokenizer: A tokenizer or processor. The default is the one saved with the model.
        task: How to run an `nn.Module` that is not from transformers. The default classifies.
        device: Where to load a named model. The default is a GPU if there is one.
        labels: Class names, to put a new classification head on a named model.
        base: A loaded model. An adapter of it shares its storage, and an adapter whose recorded
            base no longer exists is applied to it.
        multimodal: Load a multimodal checkpoint whole, even if it has a text-only class.

    Returns:
        The module with its tokenizer, which every other function accepts as a model.

    Raises:
        LearnscopeError: If the files are missing, need pickles or remote code, or do not match
            the model tensor for tensor.
    """
    if isinstance(source, ModelWrapper):
        return source
    if isinstance(source, nn.Module):
        return _wrap_live_module(source, tokenizer, task)
    if not isinstance(source, str | os.PathLike):
        raise LearnscopeError(
            f"A model is a name, a directory or an nn.Module, not a {type(source).__name__}."
        )
    with _translate_load_errors(source):
        location, device_map = ModelLocation.parse(source).pin_revision(), _get_device_map(device)
        verify_checksums(Path(location.name))
        tokenizer = tokenizer or _load_tokenizer(location)
        if location.find_file("adapter_config.json"):
            return _load_adapter(SavedAdapter.read(location), tokenizer, device_map, base)
        multimodal = multimodal or (base is not None and is_wrapper(base.module))
        module, initialized = load_checkpoint(location, device_map, labels, multimodal)
        if is_image_classifier(module.config):
            return ImageClassifier(module.eval(), _load_image_processor(location), str(location))
    model = _wrap_text_model(module.eval(), tokenizer, str(location))
    model.initialized_parameters = initialized
    return model


def load_base(
    source: ModelSource, tuned_sources: Sequence[ModelSource], **options: Any
) -> ModelWrapper:
    """Load the model that `tuned_sources` are compared with, as it was before their training."""
    multimodal = any(map(_is_multimodal, tuned_sources))
    model = load_model(source, multimodal=multimodal, **options)
    for tuned in tuned_sources:
        module: Any = tuned.module if isinstance(tuned, ModelWrapper) else tuned
        module = getattr(module, "_orig_mod", module)
        # peft injects its layers into the base object itself.
        if is_adapter(module) and module is not model.module and model.module in module.modules():
            return model.with_module(_recover_base(module))
    return model


def get_model_name(source: ModelSource, index: int) -> str:
    """Return the name under which a report lists the model at `index`."""
    if isinstance(source, str | os.PathLike):
        return str(source)
    return getattr(source, "source_name", None) or f"model {index}"


def find_model_file(source_name: str, file_name: str) -> Path | None:
    return ModelLocation.parse(source_name).find_file(file_name)


def choose_device(name: str | None) -> torch.device:
    name = None if name == "auto" else name
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        # The tensor's device has an index. transformers reads a bare "cuda" as cuda:$LOCAL_RANK.
        return torch.empty(1, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise LearnscopeError(f"Cannot use the device {name}: {summarize_error(error)}.") from error


def _get_device_map(name: str | None) -> str:
    """Return `auto` to have accelerate distribute the layers over the GPUs, or one device."""
    return "auto" if name == "auto" and torch.cuda.device_count() > 1 else str(choose_device(name))


@contextmanager
def _translate_load_errors(source: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ImportError as error:  # a quantized model names the package that it needs
        raise LearnscopeError(f"Cannot load {source}: {summarize_error(error)}.") from error
    except (OSError, ValueError, SafetensorError) as error:
        origin = "" if Path(source).is_dir() else ", which is not a local directory, from the Hub"
        raise LearnscopeError(
            f"Cannot load {source}{origin}: {summarize_error(error)[:200]}. Pass a Hub name or a "
            "directory with safetensors weights; pickled weights and remote code are not loaded."
        ) from error


def _is_multimodal(source: ModelSource) -> bool:
    if not isinstance(source, str | os.PathLike):
        return is_wrapper(source.module if isinstance(source, ModelWrapper) else source)
    with _translate_load_errors(source):
        location = ModelLocation.parse(source).pin_revision()
        is_saved_adapter = location.find_file("adapter_config.json") is not None
        return is_saved_adapter and SavedAdapter.read(location).is_multimodal


def _load_adapter(
    adapter: SavedAdapter, tokenizer: Any, device_map: str, loaded_base: ModelWrapper | None
) -> ModelWrapper:
    base_location, labels = _find_recorded_base(adapter), adapter.read_labels()
    if loaded_base is not None and is_adapter(loaded_base.module):
        loaded_base = None
    if loaded_base is None:
        base_location = base_location or _find_moved_base(adapter, device_map)
    elif base_location is None:
        log.info("The recorded base of %s does not exist, so BASE is used.", adapter.location)
        if loaded_base.source_name:
            base_location = ModelLocation.parse(loaded_base.source_name)
    is_reusable = loaded_base is not None and (
        base_location is None
        or (
            (loaded_base.source_name == str(base_location) and not labels)
            and is_wrapper(loaded_base.module) == adapter.is_multimodal
        )
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if loaded_base is not None and is_reusable:
            module, initialized = adapter.copy_base(loaded_base.module), set[str]()
            tokenizer = tokenizer or loaded_base.tokenizer
        elif base_location is None:
            raise LearnscopeError(
                f"The base model of {adapter.location} is not at "
                f"{adapter.config.base_model_name_or_path!r}. Set base_model_name_or_path in its "
                "adapter_config.json to the base model's name or directory."
            )
        else:
            verify_checksums(Path(base_location.name))
            module, initialized = load_checkpoint(
                base_location, device_map, labels, adapter.is_multimodal
            )
            tokenizer = tokenizer or _load_tokenizer(base_location)
        adapted = adapter.apply(module, initialized)
    if infer_kind_from_module(adapted) is None:
        processor = getattr(loaded_base, "processor", None) or _load_image_processor(
            base_location or adapter.location
        )
        return ImageClassifier(adapted.eval(), processor, str(adapter.location))
    if len(labels) == 1 and tokenizer and adapter.location.find_file(TRAINER_ARGS_FILE):
        # RewardTrainer sets this, and an adapter does not save it.
        adapted.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return _wrap_text_model(adapted.eval(), tokenizer, str(adapter.location))


def _find_recorded_base(adapter: SavedAdapter) -> ModelLocation | None:
    with suppress(LearnscopeError, OSError, ValueError):
        if name := adapter.config.base_model_name_or_path:
            location = ModelLocation.parse(name)
            location = ModelLocation(location.name, location.revision or adapter.config.revision)
            if Path(location.name).is_dir():
                return ModelLocation(location.name)
            return location.pin_revision() if location.find_file("config.json") else None
    return None


def _find_moved_base(adapter: SavedAdapter, device_map: str) -> ModelLocation | None:
    """Search near a `finetune` run for a model with the fingerprint that the run recorded."""
    name, directory = adapter.config.base_model_name_or_path, adapter.directory
    run_directory = directory.parents[1] if directory.parent.name == "checkpoints" else directory
    if not name or not (run_directory / RUN_FILE).exists():
        return None
    stored_fingerprint = read_run_record(run_directory)["inputs"].get("model weights")

    def is_base(path: str) -> bool:
        fingerprint = load_model(path, device=device_map).compute_fingerprint()
        return not describe_difference("model", stored_fingerprint, fingerprint)

    path = locate_input(name, [directory], is_base)
    return ModelLocation.parse(path) if Path(path).is_dir() and is_base(path) else None


def _recover_base(adapter: Any) -> nn.Module:
    """Return the base of a live adapter, from its files if the adapter has overwritten it."""
    base: Any = clone_without_adapter(adapter)
    inner = unwrap_peft_model(adapter)
    base_pointers = {parameter.data_ptr() for parameter in base.parameters()}
    trains_base = any(p.requires_grad and p.data_ptr() in base_pointers for p in inner.parameters())
    if not (trains_base or any(map(modifies_base, adapter.peft_config.values()))):
        return base
    with suppress(LearnscopeError):
        if name := getattr(inner, "name_or_path", None):
            device = str(next(base.parameters()).device)
            saved: Any = load_model(name, device=device, multimodal=is_wrapper(inner)).module
            embeddings = base.get_input_embeddings().weight
            if type(saved) is type(base) and embeddings.equal(
                saved.get_input_embeddings().weight.to(embeddings)
            ):
                return saved
    raise LearnscopeError(
        "BASE is the object that the adapter was injected into, and the adapter has overwritten "
        "its weights (through `bias`, `init_lora_weights` or trainable base parameters). Pass the "
        "base by name, or a copy that was made before `get_peft_model`."
    )


def _load_tokenizer(location: ModelLocation) -> Any:
    from transformers import AutoTokenizer

    # Without files, AutoTokenizer builds an empty tokenizer without an error.
    files = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt")
    if not any(location.find_file(name) for name in files):
        return None
    return AutoTokenizer.from_pretrained(
        location.name, revision=location.revision, trust_remote_code=False
    )


def _load_image_processor(location: ModelLocation) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    if not any(map(location.find_file, ("preprocessor_config.json", "processor_config.json"))):
        raise LearnscopeError(f"{location.name} has no image processor. Save it in that directory.")
    return AutoImageProcessor.from_pretrained(
        location.name, revision=location.revision, trust_remote_code=False
    )


def _wrap_live_module(module: Any, tokenizer: Any, task: Task | None) -> ModelWrapper:
    module = getattr(module, "_orig_mod", module)  # unwraps torch.compile
    if next(module.parameters(), None) is None:
        raise LearnscopeError("The model has no parameters.")
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point() and parameter.element_size() == 1:
            raise LearnscopeError(
                f"{name} is stored in {parameter.dtype}, which has no gradient. Pass the model by "
                "name, which dequantizes it."
            )
    if task or infer_kind_from_module(module) is None:
        return TaskModel(module, task)
    for config in module.peft_config.values() if is_adapter(module) else ():
        require_supported(config)
    if tokenizer is None and module.config.name_or_path:
        tokenizer = _load_tokenizer(ModelLocation(module.config.name_or_path))
    return _wrap_text_model(module, tokenizer, None)


def _wrap_text_model(module: Any, tokenizer: Any, source_name: str | None) -> TextModel:
    if hasattr(processor := tokenizer, "tokenizer"):
        tokenizer = copy.copy(processor.tokenizer)
        tokenizer.chat_template = tokenizer.chat_template or processor.chat_template
    kind = infer_kind_from_module(module)
    assert kind is not None
    wrapper: Any = {"classifier": Classifier, "seq2seq": EncoderDecoder}.get(kind, LanguageModel)
    return wrapper(module, tokenizer, kind, source_name)
