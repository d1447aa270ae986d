"""Loads a saved PEFT adapter, and verifies that every one of its tensors was used."""

import re
import warnings
from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from learnscope.errors import LearnscopeError, summarize_error
from learnscope.models.adapters import clone_with_shared_weights, modifies_base, strip_adapter_name
from learnscope.models.location import ModelLocation
from learnscope.storage.atomic import read_json

LABELS_FILE = "labels.json"
# These replace the base weights by a residual that depends on data or on random numbers.
_IRREPRODUCIBLE_INITS = ("corda", "astra", "lora_ga", "pissa_niter")
# peft saves a wrapped embedding under two names, and loads one.
_ALIAS = re.compile(r"\.(modules_to_save|token_adapter)\.")


@dataclass(frozen=True)
class SavedAdapter:
    location: ModelLocation
    directory: Path
    config: Any
    shapes: dict[str, list[int]]
    """The shape of each saved tensor."""

    @staticmethod
    def read(location: ModelLocation) -> "SavedAdapter":
        from peft import PeftConfig

        weights_file = location.find_file("adapter_model.safetensors")
        if weights_file is None:
            raise OSError("it has no adapter_model.safetensors")
        with safe_open(weights_file, "pt") as tensors:
            shapes = {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
        config = PeftConfig.from_pretrained(str(weights_file.parent))
        require_supported(config)
        if str(init := getattr(config, "init_lora_weights", "")).startswith(_IRREPRODUCIBLE_INITS):
            raise LearnscopeError(
                f"{location} was initialized with {init}, which changed the base weights in a way "
                "that its files do not record. Save it with `path_initial_model_for_weight_"
                "conversion`, or merged, or pass the live model from Python."
            )
        return SavedAdapter(location, weights_file.parent, config, shapes)

    @property
    def is_multimodal(self) -> bool:
        """Whether it was trained on a multimodal wrapper, and not on its text-only class."""
        return any(".language_model." in name for name in self.shapes)

    def read_labels(self) -> list[str]:
        if self.config.task_type != "SEQ_CLS":
            return []
        if labels_file := self.location.find_file(LABELS_FILE):
            return read_json(labels_file)
        for name, shape in self.shapes.items():
            if name.endswith((".classifier.weight", "classifier.out_proj.weight", "score.weight")):
                return [f"LABEL_{index}" for index in range(shape[0])]
        return []

    def copy_base(self, base: nn.Module) -> nn.Module:
        """Return a copy of `base` that shares its storage only if loading cannot write to it."""
        only_adds_layers = all(".lora_" in name for name in self.shapes)
        clone = clone_with_shared_weights(base)
        return clone if only_adds_layers and not modifies_base(self.config) else deepcopy(clone)

    def apply(self, base: Any, initialized: Collection[str]) -> Any:
        """Inject the adapter into `base`, whose `initialized` parameters it must provide."""
        from peft import PeftModel, get_peft_model_state_dict

        directory, saved_names = str(self.directory), set(map(strip_adapter_name, self.shapes))
        required = {*initialized, *self._resize_embeddings(base)}
        try:
            with warnings.catch_warnings(action="ignore"):
                module = PeftModel.from_pretrained(base, directory, config=self.config)
                # A second load over NaN reveals every tensor that the file does not provide.
                tensors = get_peft_model_state_dict(module, save_embedding_layers=False)
                for tensor in tensors.values():
                    if tensor.is_floating_point():
                        tensor.fill_(torch.nan)
                report = module.load_adapter(directory, module.active_adapter)
        except (KeyError, RuntimeError, ValueError) as error:
            details = str(error).splitlines()[1:2] or [summarize_error(error)]
            raise self._build_mismatch_error(details[0].strip()[:300], base) from error
        tensors = get_peft_model_state_dict(module, save_embedding_layers=False)
        missing = [name for name, tensor in tensors.items() if tensor.isnan().any()]
        if missing := missing + sorted(required - saved_names):
            raise self._build_mismatch_error(f"it has no finite values for {missing[0]}", base)
        if unused := [name for name in report.unexpected_keys if not _ALIAS.search(name)]:
            raise self._build_mismatch_error(f"the model has no parameter for {unused[0]}", base)
        module.has_saved_embeddings = bool(self._get_embedding_sizes(base))
        return module

    def _get_embedding_sizes(self, base: Any) -> dict[str, int]:
        """Return the row count of each saved input or output embedding, by parameter name."""
        embeddings = base.get_input_embeddings(), base.get_output_embeddings()
        names = {f"{name}.weight" for name, module in base.named_modules() if module in embeddings}
        saved_names = (strip_adapter_name(n.replace(".token_adapter", "")) for n in self.shapes)
        saved = dict(zip(saved_names, self.shapes.values(), strict=True))
        return {name: saved[name][0] for name in names & set(saved)}

    def _resize_embeddings(self, base: Any) -> list[str]:
        """Add the tokens that training added. Return the embeddings that are now random."""
        row_counts = self._get_embedding_sizes(base)
        old_count = base.get_input_embeddings().weight.shape[0]
        if (new_count := max(row_counts.values(), default=old_count)) == old_count:
            return []
        base.resize_token_embeddings(new_count, mean_resizing=False)
        names_by_parameter: dict[int, list[str]] = {}
        for name, parameter in base.named_parameters(remove_duplicate=False):
            if parameter.ndim == 2 and len(parameter) == new_count > old_count:
                names_by_parameter.setdefault(id(parameter), []).append(name)
        return [names[0] for names in names_by_parameter.values() if not row_counts.keys() & names]

    def _build_mismatch_error(self, reason: str, base: Any) -> LearnscopeError:
        return LearnscopeError(
            f"The adapter {self.location} does not match its base {base.name_or_path}: {reason}. "
            "Check base_model_name_or_path and the targets in adapter_config.json."
        )


def require_supported(config: Any) -> None:
    if config.is_prompt_learning:
        raise LearnscopeError("Prompt-tuning adapters are not supported. Use LoRA or a full model.")
