"""Samples are joined on their genes, whichever identifiers each uses."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

from pseudodiff import InputError
from pseudodiff._io.concatenation import concatenate_samples

pytestmark = pytest.mark.filterwarnings("ignore")
SYMBOLS = ["Xkr4", "Sox17", "Septin1", "Neurog3"]
GENE_IDS = [f"ENSMUSG{index:011d}" for index in range(4)]
EXPECTED_ROW = [1, 2, 3, 4]


def create_sample(var_names, *, reverse=False, **columns):
    """Create one cell whose counts are `EXPECTED_ROW`. `reverse` reverses the order of its genes."""
    adata = AnnData(np.array([EXPECTED_ROW], np.float32), var=pd.DataFrame(columns, index=var_names))
    adata = adata[:, ::-1].copy() if reverse else adata
    adata.raw = adata.copy()
    return adata


def test_symbols_and_ids_are_joined_through_a_sample_with_both(caplog):
    versioned_ids = [f"{gene_id}.7" for gene_id in GENE_IDS]
    samples = {
        "ids": create_sample(versioned_ids, reverse=True),
        "symbols": create_sample(SYMBOLS, reverse=True),
        "both": create_sample(SYMBOLS, gene_ids=GENE_IDS),
    }
    merged = concatenate_samples(samples)
    assert merged[:, SYMBOLS].X.tolist() == [EXPECTED_ROW] * 3
    assert merged.raw[:, SYMBOLS].X.tolist() == [EXPECTED_ROW] * 3
    assert list(merged.var.loc[SYMBOLS, "gene_ids"]) == GENE_IDS
    assert "Renamed 4 genes of ids to their names in both" in caplog.text
    assert list(samples["ids"].var_names) == list(samples["ids"].raw.var_names) == versioned_ids[::-1]


@pytest.mark.parametrize(
    ("first_symbols", "second_symbols"),
    [
        (SYMBOLS, ["Xkr4", "Sox17", "Sept1", "Neurog3"]),
        (["Xkr4", "Ptp4a1", "Ptp4a1", "Neurog3"], ["Xkr4", "Ptp4a1", "Ptp4a1", "Neurog3"]),
    ],
)
def test_renamed_and_duplicate_symbols_are_joined_by_id(first_symbols, second_symbols):
    first = create_sample(first_symbols, gene_ids=GENE_IDS)
    second = create_sample(second_symbols, gene_ids=GENE_IDS, reverse=True)
    assert concatenate_samples({"a": first, "b": second}).X.tolist() == [EXPECTED_ROW] * 2


def test_duplicate_symbols_without_ids_are_kept():
    symbols = ["Xkr4", "Ptp4a1", "Ptp4a1", "Neurog3"]
    merged = concatenate_samples({"a": create_sample(symbols, n_cells=1), "b": create_sample(symbols, n_cells=2)})
    assert merged.X.tolist() == [EXPECTED_ROW] * 2


def test_symbol_column_that_differs_keeps_its_name():
    first = create_sample(GENE_IDS, gene_symbols=SYMBOLS)
    second = create_sample(GENE_IDS, gene_symbols=["Xkr4", "Sox17", "Sept1", "Neurog3"])
    var = concatenate_samples({"a": first, "b": second}).var
    assert list(var["gene_symbols"]) == SYMBOLS
    assert var["gene_symbols-b"].iloc[2] == "Sept1"


@pytest.mark.parametrize("other_names", [GENE_IDS, [symbol.upper() for symbol in SYMBOLS]])
def test_unlinked_ids_and_symbols_of_another_species_are_rejected(other_names):
    with pytest.raises(InputError, match="share no gene"):
        concatenate_samples({"a": create_sample(SYMBOLS), "b": create_sample(other_names)})
