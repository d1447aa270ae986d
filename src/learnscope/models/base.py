"""What every capability needs from a model, whatever its kind."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from learnscope.data.batching import Batcher
from learnscope.data.examples import Example, Segment
from learnscope.data.readers import DataSource
from learnscope.errors import LearnscopeError
from learnscope.models.fingerprint import compute_fingerprint
from learnscope.models.kernels import limit_onednn_caches
from learnscope.models.outputs import ModelOutputs
from learnscope.settings.base import ReadSettings

if TYPE_CHECKING:
    from learnscope.models.session import ModelSession


class ModelWrapper(ABC):
    """A PyTorch module, and the conversion of rows to its inputs. A session runs it."""

    kind: str
    tokenizer: Any = None
    task: Any = None
    linear_head: nn.Linear | None = None
    """A language model's output layer, if the logits are exactly that layer's output."""

    def __init__(self, module: nn.Module, source_name: str | None = None) -> None:
        limit_onednn_caches()
        self.module = module
        self.source_name = source_name
        """The Hub name or directory that loads this model again, if there is one."""

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @abstractmethod
    def read_records(
        self, source: DataSource, settings: ReadSettings, strict: bool, columns: Sequence[str]
    ) -> Iterator[Any]:
        """Stream records, which may also be identified by the objective's `columns`."""

    @abstractmethod
    def encode_row(self, record: Any, settings: ReadSettings) -> Example:
        """Encode one sequence or one row of tensors, or raise `UnusableRowError`."""

    @abstractmethod
    def collate(self, segments: Sequence[Segment]) -> Any: ...

    @abstractmethod
    def forward(self, collated: Any, session: "ModelSession") -> ModelOutputs: ...

    def with_module(self, module: nn.Module) -> Self:
        """Return this wrapper around another module of the same kind."""
        wrapper = copy.copy(self)
        wrapper.module = module
        return wrapper

    def build_batcher(self, batch_tokens: int | None = None) -> Batcher:
        if self.device.type != "cpu":
            return Batcher(batch_tokens or 32768)
        # On a CPU, larger batches make a large model no faster and only take memory.
        return Batcher(batch_tokens or (640 if self.count_parameters() > 50_000_000 else 1024))

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    def list_active_modules(self) -> dict[str, nn.Module]:
        """Return the named modules, without those that only modalities other than text use."""
        return dict(self.module.named_modules())

    def get_output_layer(self) -> nn.Module | None:
        """Return the vocabulary-sized layer, which is not attributed."""
        return None

    def compute_fingerprint(self) -> str:
        """Identify the function that the model computes, wherever its files are."""
        return compute_fingerprint(self.kind, self.module, self.tokenizer, self.task)


def require_finite(values: Tensor, rows: Sequence[int], quantity: str) -> None:
    """Raise, naming the first of `rows` whose `values` are not all finite."""
    is_invalid = ~values.flatten(1).isfinite().all(dim=1)
    if is_invalid.any():
        raise LearnscopeError(
            f"The {quantity} of row {rows[int(is_invalid.nonzero()[0])]} is not finite. The "
            "arithmetic overflowed (try --precision fp32), or the weights or the row contain NaN."
        )


def upcast_to_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
