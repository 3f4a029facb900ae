"""The inputs of the joint model: counts and optional conditioning information."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from pseudodiff._preprocessing.normalization import compute_log_depth


@dataclass(frozen=True, kw_only=True)
class Conditioning:
    """Prior information about each cell. Simulated data has an additional leading axis over datasets."""

    root: Tensor | None = None  # [cells] bool
    terminal: Tensor | None = None  # [cells] bool
    stage: Tensor | None = None  # [cells] float32 mid-rank of the time point in (0, 1), NaN where unknown
    batch: Tensor | None = None  # [cells] int64 codes from 0
    condition: Tensor | None = None  # [cells] int64 codes from 1; 0 for cells that are not corrected
    embedding: Tensor | None = None  # [cells, dims] float32, replaces the principal components

    @property
    def specifies_direction(self) -> bool:
        """Whether root cells, terminal cells or time points are set."""
        return any(value is not None for value in (self.root, self.terminal, self.stage))

    def to_dict(self) -> dict[str, Tensor]:
        """The fields that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def map(self, transform: Callable[[Tensor], Tensor]) -> Self:
        """Apply `transform`, such as row selection or a device transfer, to every field that is not None."""
        return replace(self, **{name: transform(value) for name, value in self.to_dict().items()})


@dataclass(frozen=True)
class Cells(Conditioning):
    """Counts, with their conditioning information."""

    spliced: Tensor  # [cells, genes] float32 molecule counts, not normalized
    unspliced: Tensor | None = None  # [cells, genes]; None for expression-only data, which is stored in `spliced`
    proliferation: Tensor | None = None  # [cells] mean expression of S and G2/M genes; NaN if none is measured

    @property
    def layers(self) -> list[Tensor]:
        """[unspliced, spliced], or [spliced] for expression-only data."""
        return [self.spliced] if self.unspliced is None else [self.unspliced, self.spliced]

    def with_layers(self, layers: Sequence[Tensor]) -> Cells:
        """A copy with the counts replaced by `layers`, in the order of `Cells.layers`."""
        return replace(self, spliced=layers[-1], unspliced=layers[0] if len(layers) > 1 else None)

    def compute_log_depth(self) -> Tensor:
        """Log sequencing depth [..., cells, 1]: log1p of the total count over all layers."""
        return compute_log_depth(self.layers)
