"""The settings with which a run read and embedded its expression."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from anndata import AnnData

from pseudodiff._input.counts import CountReader
from pseudodiff._input.layers import LayerChoice, relocate_layers
from pseudodiff._results.pseudotime import PseudotimeResult


@dataclass(frozen=True)
class ExpressionConfig:
    layer_choice: LayerChoice
    batch_key: str | None = None
    condition_key: str | None = None
    use_rep: str | None = None
    has_unmeasured_genes: bool = False  # the run found genes that were not measured in some cells, as after a merge
    # The run's stored reference model, which holds its projection and genes. Layout 1 and per-gene runs have none.
    reference_arrays: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> ExpressionConfig:
        """Return the configuration of a run without a stored projection."""
        return cls(
            LayerChoice.from_params(params),
            batch_key=params.get("batch_key"),
            condition_key=params.get("condition_key"),
            use_rep=params.get("use_rep"),
            has_unmeasured_genes=bool(params.get("n_unmeasured_genes", 0)),
        )

    @classmethod
    def from_result(cls, adata: AnnData, result: PseudotimeResult) -> ExpressionConfig:
        """Return the configuration of `result`, with the projection that `adata` stores for it."""
        return replace(cls.from_params(result.params), reference_arrays=adata.uns[result.keys.key].get("atlas"))

    @property
    def has_unspliced(self) -> bool:
        return self.layer_choice.has_unspliced

    def create_reader(self, adata: AnnData) -> CountReader:
        return CountReader(adata, relocate_layers(adata, self.layer_choice))
