"""Read molecule counts from the selected layers."""

from collections.abc import Mapping
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData
from scipy.sparse import csr_matrix

from pseudodiff._errors import InputError
from pseudodiff._input.layers import LAYER_PARAMETERS, LayerChoice, get_layer
from pseudodiff._input.lookup import find_gene_features
from pseudodiff._input.storage import prepare_row_access, read_rows, to_csr
from pseudodiff._input.units import LayerScales, find_fractional_rows, fit_layer_scales


class ValidatedBlock(NamedTuple):
    """A validated copy of some rows of each layer."""

    values: dict[str, csr_matrix]  # by layer: [rows, genes] float32, with only positive values stored
    missing: np.ndarray  # [genes] bool: NaN in at least one row, or not a gene; `values` has 0 there


class CountReader:
    """Reads rows of the selected layers without modifying them. Features other than genes are read as missing."""

    def __init__(self, adata: AnnData, choice: LayerChoice) -> None:
        self.choice = choice
        self.n_obs, self.n_vars = adata.shape
        self.is_gene = find_gene_features(adata)
        self.layers = {name: prepare_row_access(get_layer(adata, name), name) for name in choice.names}
        # Keyed by the row types of a block, because concatenated samples may be on different scales.
        self._scale_cache: dict[tuple[bool, ...], LayerScales] = {}

    def read(self, rows: slice | np.ndarray) -> tuple[csr_matrix, csr_matrix, np.ndarray]:
        """Return spliced and unspliced counts, each float32 [rows, genes], and `ValidatedBlock.missing`.

        For expression-only data, the unspliced counts are all zero.
        """
        values, missing = self._read_block(rows)
        row_types = _detect_row_types(values)
        if row_types not in self._scale_cache:
            self._scale_cache[row_types] = fit_layer_scales(values)
        spliced, unspliced = convert_to_counts(values, self.choice, self._scale_cache[row_types])
        return spliced, unspliced, missing

    def read_values(self, rows: slice | np.ndarray) -> dict[str, csr_matrix]:
        """Return the validated values [rows, genes] of each layer, on their stored scale."""
        return self._read_block(rows).values

    def _read_block(self, rows: slice | np.ndarray) -> ValidatedBlock:
        return validate_block({name: read_rows(matrix, rows) for name, matrix in self.layers.items()}, self.is_gene)


def validate_block(layers: Mapping[str, Any], is_gene: np.ndarray) -> ValidatedBlock:
    """Copy the rows of each layer to CSR, with 0 for NaN and outside the mask `is_gene` [genes].

    Raises `InputError` for negative or infinite values.
    """
    values = {name: to_csr(matrix) for name, matrix in layers.items()}
    missing = ~is_gene
    for name, matrix in values.items():
        if not is_gene.all():
            matrix.data[~is_gene[matrix.indices]] = 0
        minimum = matrix.data.min(initial=1)
        if np.isnan(minimum):
            is_nan = np.isnan(matrix.data)
            missing[matrix.indices[is_nan]] = True
            matrix.data[is_nan] = 0
            minimum = matrix.data.min()
        if np.isinf(minimum) or np.isinf(matrix.data.max(initial=1)):
            raise _build_layer_error(f"Layer {name!r} contains infinite values, as after a division by zero.")
        if minimum < 0:
            raise _build_layer_error(
                f"Layer {name!r} contains negative values such as {minimum:.3g}, as after scaling or batch correction."
            )
        if minimum == 0:
            matrix.eliminate_zeros()
    return ValidatedBlock(values, missing)


def convert_to_counts(
    values: Mapping[str, csr_matrix], choice: LayerChoice, scales: LayerScales
) -> tuple[csr_matrix, csr_matrix]:
    """Convert validated `values` to counts in place, and sum the layers into spliced and unspliced [rows, genes]."""
    for name, scale in scales.items():
        scale.to_counts(values[name])
    spliced = reduce(add, (values[name] for name in choice.spliced))
    if not choice.has_unspliced:
        return spliced, csr_matrix(spliced.shape, dtype=np.float32)
    return spliced, reduce(add, (values[name] for name in choice.unspliced))


def _detect_row_types(values: Mapping[str, csr_matrix]) -> tuple[bool, ...]:
    """Return two flags for each layer: whether it has fractional rows, and whether it has nonempty integer rows."""
    flags = []
    for matrix in values.values():
        is_nonempty = np.diff(matrix.indptr) > 0
        is_fractional = find_fractional_rows(matrix)[is_nonempty]
        flags += [bool(is_fractional.any()), not is_fractional.all()]
    return tuple(flags)


def _build_layer_error(cause: str) -> InputError:
    return InputError(
        f"{cause} Select counts or log-transformed counts with `layer`, or with `spliced` and `unspliced`.",
        parameters=LAYER_PARAMETERS,
    )
