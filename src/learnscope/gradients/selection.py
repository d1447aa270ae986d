"""Selects the layers to attribute."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from learnscope.errors import LearnscopeError
from learnscope.gradients.layers.base import LAYER_ADAPTERS, LayerAdapter
from learnscope.models.adapters import is_adapter, is_adapter_parameter
from learnscope.models.base import ModelWrapper


def find_layers(
    model: ModelWrapper, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> list[LayerAdapter]:
    """Return the model's layers, or only its adapter's, filtered by patterns on their names."""
    output_layer, is_adapted = model.get_output_layer(), is_adapter(model.module)
    candidates = {
        name: (adapter_class, module)
        for name, adapter_class, module in _list_candidates(model.list_active_modules())
        if module is not output_layer and (is_adapter_parameter(name) or not is_adapted)
    }
    if not candidates:
        raise LearnscopeError(
            "The model (or its adapter) has no linear or convolution layer that is not quantized."
        )
    for pattern in (*include, *exclude):
        if not any(matches_any(name, [pattern]) for name in candidates):
            raise LearnscopeError(
                f"No module matches {pattern!r}. Names look like {', '.join(list(candidates)[:4])}."
            )
    selected = [name for name in candidates if is_selected(name, include, exclude)]
    if not selected:
        raise LearnscopeError("--modules and --exclude-modules select no layer.")
    return _merge_shared([(name, *candidates[name]) for name in selected])


def find_layers_by_name(model: ModelWrapper, names: Sequence[str]) -> list[LayerAdapter]:
    """Return the layers that an index stores, whatever the current selection rules are."""
    candidates = _list_candidates(dict(model.module.named_modules()))
    layers = {layer.name: layer for layer in _merge_shared(list(candidates))}
    if missing := set(names) - set(layers):
        raise LearnscopeError(f"The model has no layer {min(missing)}, which the index stores.")
    return [layers[name] for name in names]


def is_selected(name: str, include: Sequence[str], exclude: Sequence[str]) -> bool:
    return (not include or matches_any(name, include)) and not matches_any(name, exclude)


def matches_any(name: str, patterns: Sequence[str]) -> bool:
    """A pattern is a glob that may match any part of the name."""
    return any(fnmatchcase(name, f"*{pattern}*") for pattern in patterns)


def is_attributable(module: nn.Module) -> bool:
    return any(candidate is module for _, _, candidate in _list_candidates({"": module}))


def _list_candidates(
    modules: dict[str, nn.Module],
) -> Iterator[tuple[str, type[LayerAdapter], Any]]:
    candidates = [
        (layer_name, adapter_class, layer)
        for name, module in modules.items()
        for adapter_class in LAYER_ADAPTERS
        for layer_name, layer in adapter_class.find_modules(name, module).items()
    ]
    # Stored factors are numbered in this order: real modules first, then fused tensors.
    return iter(sorted(candidates, key=lambda candidate: candidate[0] not in modules))


def _merge_shared(candidates: list[tuple[str, type[LayerAdapter], Any]]) -> list[LayerAdapter]:
    groups: dict[Any, tuple[str, type[LayerAdapter], list[Any]]] = {}
    for name, adapter_class, module in candidates:
        is_stored = isinstance(module.weight, nn.Parameter)  # a computed weight has no stable id
        key = (id(module.weight), id(module.bias)) if is_stored else name
        groups.setdefault(key, (name, adapter_class, []))[2].append(module)
    return [adapter_class(name, tuple(modules)) for name, adapter_class, modules in groups.values()]
