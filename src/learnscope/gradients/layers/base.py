"""The layer contract: a layer is one matrix that is applied at many positions.

A row's gradient is then the sum over positions of the outer product of the output gradient and
the input, which has a trailing 1 if the layer has a bias.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

Tap = Callable[[Tensor, Tensor], Tensor]
"""Takes a layer's input and output, and returns the tensor that replaces the output."""

LAYER_ADAPTERS: list[type["LayerAdapter"]] = []


def register_layer_adapter[T: type["LayerAdapter"]](adapter_class: T) -> T:
    LAYER_ADAPTERS.append(adapter_class)
    return adapter_class


@dataclass(frozen=True)
class LayerAdapter(ABC):
    """The projection methods return `[batch, ..., width]` tensors."""

    name: str
    modules: tuple[Any, ...]
    """Several modules if they share their parameters."""

    has_positions = True
    """Whether the positions of the factors are those of the layer's input."""

    @classmethod
    @abstractmethod
    def find_modules(cls, name: str, module: nn.Module) -> dict[str, Any]:
        """Return the layers of this type that `module` itself holds, by name."""

    @abstractmethod
    def to_matrix(self, weight: Tensor) -> Tensor:
        """Arrange a tensor that is shaped like the weight as `[outputs, inputs]`."""

    @abstractmethod
    def project_inputs(self, inputs: Tensor, basis: Tensor) -> Tensor:
        """Multiply each position's input by a `[k, inputs]` basis."""

    @abstractmethod
    def project_outputs(self, gradient: Tensor, basis: Tensor) -> Tensor:
        """Multiply each position's output gradient by a `[k, outputs]` basis."""

    def unfold_inputs(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        return self.project_inputs(
            inputs, torch.eye(self.shape[1], dtype=dtype, device=self.device)
        )

    def unfold_outputs(self, gradient: Tensor) -> Tensor:
        return self.project_outputs(gradient, torch.eye(self.shape[0]).to(gradient))

    @contextmanager
    def intercept(self, tap: Tap) -> Iterator[None]:
        """Pass every call of the layer through `tap`."""

        def hook(_: nn.Module, args: tuple, kwargs: dict, output: Any) -> Any:
            is_tensor = isinstance(output, Tensor)  # otherwise verification reports the layer
            return tap((*args, *kwargs.values())[0], output) if is_tensor else output

        with ExitStack() as stack:
            for module in self.modules:
                stack.enter_context(
                    module.register_forward_hook(hook, with_kwargs=True, prepend=True)
                )
            yield

    @property
    def module(self) -> Any:
        return self.modules[0]

    @property
    def device(self) -> torch.device:
        return self.module.weight.device

    @property
    def has_bias(self) -> bool:
        return self.module.bias is not None

    @property
    def parameters(self) -> list[Tensor]:
        return [self.module.weight, *([self.module.bias] if self.has_bias else [])]

    @property
    def parameter_names(self) -> list[str]:
        return [f"{self.name}.{n}".lstrip(".") for n in ("weight", "bias")[: 1 + self.has_bias]]

    @cached_property
    def shape(self) -> tuple[int, int]:
        """Outputs by inputs, where the bias counts as an input."""
        output_count, input_count = self.to_matrix(self.module.weight.detach().to("meta")).shape
        return output_count, input_count + self.has_bias

    @property
    def weight_count(self) -> int:
        return self.shape[0] * self.shape[1]

    def join_parameters(self, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Arrange tensors that are shaped like the parameters as one matrix of `shape`."""
        matrix = self.to_matrix(weight)
        return matrix if bias is None else torch.cat([matrix, bias[:, None]], dim=1)

    def split_basis(self, basis: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the columns of an input basis that belong to the weight and to the bias."""
        return (basis[:, :-1], basis[:, -1]) if self.has_bias else (basis, None)


@contextmanager
def register_layer_hooks(
    layers: Sequence[LayerAdapter], tap: Callable[[int, Tensor, Tensor], Tensor]
) -> Iterator[None]:
    """Replace each layer's output by `tap(layer_index, inputs, output)`."""
    with ExitStack() as stack:
        for layer_index, layer in enumerate(layers):
            stack.enter_context(layer.intercept(partial(tap, layer_index)))
        yield
