"""Context managers that modify a caller's module and restore it, even after an exception."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import nn

ModuleMode = Literal["eval", "train", "train_without_dropout"]


@contextmanager
def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Replace `module.forward`. The module's hooks still run."""
    previous = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        if previous is None:
            vars(module).pop("forward", None)
        else:
            vars(module)["forward"] = previous


def list_wrapped_forwards(module: nn.Module) -> list[nn.Module]:
    """Return the outer modules whose `forward` a trainer wrapped in autocast or a fused loss."""
    outer_modules = [module]
    while type(outer_modules[-1]).__module__.startswith("peft."):
        outer_modules.append(next(outer_modules[-1].children()))
    # accelerate's hook moves tensors between devices, so it is needed.
    return [m for m in outer_modules if "forward" in vars(m) and not hasattr(m, "_hf_hook")]


@contextmanager
def run_eagerly(module: nn.Module) -> Iterator[None]:
    """Bypass trainers' wrappers, compiled graphs, which skip hooks, and cuDNN's RNN kernels."""
    with ExitStack() as stack:
        for wrapped in list_wrapped_forwards(module):
            if hasattr(wrapped, "config") or hasattr(wrapped, "_original_forward"):
                class_forward = type(wrapped).forward.__get__(wrapped)
                stack.enter_context(replace_forward(wrapped, class_forward))
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing is slow
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if any(isinstance(submodule, nn.RNNBase) for submodule in module.modules()):
            # They have no backward pass in eval mode.
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield


@contextmanager
def set_mode(module: nn.Module, mode: ModuleMode) -> Iterator[None]:
    """Set `training` directly, since overrides of `train` can replace kernels or merge weights."""
    previous_modes = [(submodule, submodule.training) for submodule in module.modules()]
    try:
        for submodule, _ in previous_modes:
            is_batch_norm = isinstance(submodule, nn.modules.batchnorm._BatchNorm)
            vars(submodule)["training"] = mode == "train" or (mode != "eval" and is_batch_norm)
        yield
    finally:
        for submodule, training in previous_modes:
            vars(submodule)["training"] = training


@contextmanager
def freeze_module(module: nn.Module) -> Iterator[None]:
    """Disable parameter gradients, and upcast 16-bit tensors to fp32."""
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    tensors = (*module.parameters(), *module.buffers())
    originals = [(t, t.data) for t in tensors if t.dtype in (torch.float16, torch.bfloat16)]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        for tensor, data in originals:
            tensor.data = data.float()
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data
        for parameter in trainable:
            parameter.requires_grad_(True)
