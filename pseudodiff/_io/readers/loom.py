"""Read velocyto's .loom files, which anndata no longer supports."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._devices import preserve_thread_count

# The attributes that velocyto, anndata and kb-python use for the names.
CELL_INDEX_KEYS = ("CellID", "obs_names", "barcode")
GENE_INDEX_KEYS = ("Gene", "var_names", "target_name")
MAIN_LAYER = ""


@preserve_thread_count()
def read_loom(path: Path) -> AnnData:
    """Read a .loom file into memory, with float32 CSR matrices of shape [cells, genes]."""
    import loompy

    with loompy.connect(str(path), "r") as loom:
        layers = {name: layer.sparse().T.tocsr().astype(np.float32) for name, layer in loom.layers.items()}
        obs, obsm = _read_annotations(loom.ca, CELL_INDEX_KEYS)
        var, varm = _read_annotations(loom.ra, GENE_INDEX_KEYS)
    return AnnData(layers.pop(MAIN_LAYER), obs=obs, var=var, obsm=obsm, varm=varm, layers=layers)


def _read_annotations(attributes: Any, index_keys: tuple[str, ...]) -> tuple[Any, dict[str, np.ndarray]]:
    """Split the attributes of one axis into a table (`None` if it is empty) and multidimensional arrays.

    The table's index is the first of `index_keys` that exists, or else the first column of unique strings.
    """
    arrays = dict(attributes.items())
    table = pd.DataFrame({key: array for key, array in arrays.items() if array.ndim == 1})
    matrices = {key: array for key, array in arrays.items() if array.ndim > 1}
    fallback_keys = [key for key, column in table.items() if pd.api.types.is_string_dtype(column) and column.is_unique]
    index_key = next((key for key in (*index_keys, *fallback_keys) if key in table), None)
    if index_key:
        return table.set_index(index_key).rename_axis(None), matrices
    return (table if table.size else None), matrices
