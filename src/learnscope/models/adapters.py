"""Copies of a module that share its storage: with its PEFT adapter, without it, or merged."""

import copy
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from learnscope.errors import LearnscopeError, summarize_error
from learnscope.models.patching import list_wrapped_forwards

# With these initializations, creating an adapter leaves the base weights as they are.
_BASE_PRESERVING_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_WRAPPER_COMPONENTS = r"base_model\.model\.|\.base_layer|\.modules_to_save\.[^.]+|_orig_mod\."


def is_adapter(module: Any) -> bool:
    """Return whether `module` has an adapter, from peft or from transformers' `add_adapter`."""
    return isinstance(module, nn.Module) and bool(getattr(module, "peft_config", None))


def unwrap_peft_model(module: Any) -> Any:
    """Return the module into which the adapter's layers were injected."""
    while is_adapter(module) and type(module).__module__.startswith("peft."):
        module = next(module.children())
    return module


def is_adapter_parameter(name: str) -> bool:
    return bool(re.search(r"(^|\.)(lora_|modules_to_save\.|trainable_tokens_delta)", name))


def list_adapter_parameters(module: Any) -> dict[str, Tensor]:
    """Return the parameters that an adapter trains, including any biases of the base."""
    trains_biases = any(getattr(c, "bias", "none") != "none" for c in module.peft_config.values())
    return {
        name: parameter
        for name, parameter in module.named_parameters()
        if is_adapter_parameter(name) or (trains_biases and name.endswith("bias"))
    }


def modifies_base(config: Any) -> bool:
    """Return whether creating or training an adapter with `config` overwrites base weights."""
    return (
        getattr(config, "init_lora_weights", True) not in _BASE_PRESERVING_INITS
        or getattr(config, "bias", "none") != "none"
        or any(getattr(config, name, None) for name in ("kasa_config", "layer_replication"))
    )


def is_quantized(parameter: Tensor) -> bool:
    return not parameter.is_floating_point() or hasattr(parameter, "quant_state")


def has_quantized_weights(module: nn.Module) -> bool:
    return any(map(is_quantized, module.parameters()))


def clone_with_shared_weights(
    module: Any, *, upcast: bool = False, copy_trainable: bool = False
) -> Any:
    """Return a frozen copy of `module` in eval mode whose parameters share its storage.

    Args:
        upcast: Convert 16-bit weights to fp32, which copies them.
        copy_trainable: Copy the parameters that have `requires_grad`.
    """
    module = getattr(module, "_orig_mod", module)
    memo: dict[int, Any] = {}
    for parameter in module.parameters():
        if is_quantized(parameter):  # immutable, and its scales are attributes of the object
            memo[id(parameter)] = parameter
            continue
        data = parameter.data
        if upcast and data.dtype in (torch.float16, torch.bfloat16):
            data = data.float()
        elif copy_trainable and parameter.requires_grad:
            data = data.clone()
        memo[id(parameter)] = nn.Parameter(data, requires_grad=False)
    memo |= {id(vars(wrapped)["forward"]): None for wrapped in list_wrapped_forwards(module)}
    copied = copy.deepcopy(module, memo)
    for submodule in copied.modules():
        if vars(submodule).get("forward", ...) is None:
            del submodule.forward
        submodule.training = False
    return copied


def clone_without_adapter(module: Any) -> nn.Module:
    """Return a copy without the adapter's layers. See `modifies_base` for when it is the base."""
    return _replace_adapter_layers(module, _get_base_layer)


def clone_merged(module: Any) -> nn.Module:
    """Return an equivalent copy of `module` with its adapter merged, or its layers dequantized."""
    if not is_adapter(module):
        return _dequantize_layers(clone_with_shared_weights(module))
    if has_quantized_weights(module):
        raise LearnscopeError("An adapter cannot be merged exactly into quantized weights.")
    return _replace_adapter_layers(module, _merge_layer)


def strip_adapter_name(name: str) -> str:
    """Return a module's or parameter's name without the components that peft adds."""
    return re.sub(_WRAPPER_COMPONENTS, "", name)


def get_effective_weights(module: Any) -> dict[str, Callable[[], Tensor]]:
    """Return a getter for each use of a parameter. An adapted layer is merged when it is read."""
    root = unwrap_peft_model(module)
    getters: dict[str, Callable[[], Tensor]] = {}
    adapter_layers = dict(_find_adapter_layers(root))
    for name, parameter in root.named_parameters(remove_duplicate=False):
        prefixes = accumulate(name.split("."), "{}.{}".format)
        if (layer_name := next((p for p in prefixes if p in adapter_layers), None)) is None:
            getters[strip_adapter_name(name)] = parameter.detach
            continue
        layer = adapter_layers[layer_name]
        for leaf_name, _ in _get_base_layer(layer).named_parameters():
            getter = partial(_get_merged_parameter, layer, leaf_name)
            getters[strip_adapter_name(f"{layer_name}.{leaf_name}")] = getter
    return getters


def _find_adapter_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, child in module.named_children():
        if hasattr(type(child), "adapter_layer_names"):
            yield f"{prefix}{name}", child
        else:
            yield from _find_adapter_layers(child, f"{prefix}{name}.")


def _replace_adapter_layers(module: Any, replace_layer: Callable[[Any], nn.Module]) -> nn.Module:
    root = unwrap_peft_model(clone_with_shared_weights(module))
    for name, layer in list(_find_adapter_layers(root)):
        root.set_submodule(name, replace_layer(layer))
    vars(root).pop("peft_config", None)
    vars(root).pop("_hf_peft_config_loaded", None)
    return root


def _get_base_layer(layer: Any) -> nn.Module:
    if hasattr(type(layer), "merged") and layer.merged:
        layer = copy.deepcopy(layer)  # unmerging writes to the weights
        layer.unmerge()
    inner = layer.base_layer if hasattr(type(layer), "merged") else layer.original_module
    return _get_base_layer(inner) if hasattr(type(inner), "adapter_layer_names") else inner


def _merge_layer(layer: Any) -> nn.Module:
    if layer.disable_adapters:
        return _get_base_layer(layer)
    merged = copy.deepcopy(layer)  # merging writes to the weights
    try:
        while hasattr(type(merged), "adapter_layer_names"):
            if not hasattr(type(merged), "merged"):
                merged = merged.unload_and_optionally_merge_module(True, False, None)
                continue
            if not merged.merged:
                merged.merge()
            merged = merged.base_layer
    except (NotImplementedError, RuntimeError, ValueError) as error:
        raise LearnscopeError(f"the adapter cannot be merged ({summarize_error(error)})") from error
    return merged.requires_grad_(False)


def _get_merged_parameter(layer: Any, name: str) -> Tensor:
    return _merge_layer(layer).get_parameter(name)


def _dequantize_layers(module: Any) -> Any:
    """Replace the quantized linear layers of `module` by fp32 ones, which are differentiable."""
    for name, layer in list(module.named_modules()):
        if isinstance(layer, nn.Linear) and is_quantized(layer.weight):
            from peft.utils.integrations import dequantize_module_weight

            dense = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            weight = dequantize_module_weight(layer).float()
            dense.weight, dense.bias = nn.Parameter(weight, requires_grad=False), layer.bias
            module.set_submodule(name, dense.eval())
    return module
