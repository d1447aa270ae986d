"""Options for measuring drift."""

from dataclasses import dataclass

from learnscope.settings.base import ComputeSettings, NonNegativeInt, PositiveInt, ReadSettings


@dataclass(frozen=True, kw_only=True)
class DriftSettings(ComputeSettings, ReadSettings):
    outputs_only: bool = False
    """Compare only the predictions, which is fastest."""
    data_rows: PositiveInt | None = None
    """Compare at most this many rows of --data, evenly spaced. The default is all."""
    weights: bool = True
    """Compute weight L1 and the spectral norm."""
    fisher: bool = True
    """Compute Fisher L2, which requires a backward pass for each of --fisher-rows."""
    activations: bool = True
    """Compute activation L1 and L2."""
    similarity: bool = True
    """Compute CKA and both CKNNAs."""
    fisher_rows: PositiveInt | None = None
    """Rows to estimate the Fisher on: 16 for a language model, 64 for a classifier, else 1,024."""
    similarity_rows: PositiveInt = 2000
    """The maximum number of rows for CKA and CKNNA."""
    neighbours: PositiveInt = 10
    """The number of nearest neighbors, k, for CKNNA."""
    top: NonNegativeInt = 10
    """The number of most changed rows and tokens to list."""
