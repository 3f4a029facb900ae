"""Resolve the layers that hold spliced and unspliced counts, or expression-only data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._input.lookup import build_not_found_error, find_gene_features, to_list
from pseudodiff._input.storage import is_dask, prepare_row_access, read_rows


@dataclass(frozen=True)
class LayerChoice:
    """The layers that sum to the spliced and to the unspliced counts. "X" and "raw.X" name those matrices.

    For expression-only data, `spliced` names the expression and `unspliced` is empty.
    """

    spliced: tuple[str, ...]
    unspliced: tuple[str, ...] = ()

    @property
    def has_unspliced(self) -> bool:
        return bool(self.unspliced)

    @property
    def names(self) -> tuple[str, ...]:
        return self.spliced + self.unspliced

    def to_params(self) -> dict[str, list[str]]:
        return {"spliced": list(self.spliced), "unspliced": list(self.unspliced)}

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> LayerChoice:
        # `anndata.experimental.read_lazy` returns the stored lists as Dask arrays.
        spliced = _to_name_tuple(np.asarray(params["spliced"]))
        unspliced = _to_name_tuple(np.asarray(params["unspliced"]))
        return cls.from_names(spliced, unspliced)

    @classmethod
    def from_names(cls, spliced: tuple[str, ...], unspliced: tuple[str, ...]) -> LayerChoice:
        """Create a choice, in which identical `spliced` and `unspliced` layers are treated as expression-only data."""
        return cls(spliced, () if unspliced == spliced else unspliced)


VELOCYTO_LAYERS = LayerChoice(("spliced",), ("unspliced",))  # also STARsolo
# simpleaf's authors recommend counting ambiguous reads as spliced; velocyto's exclude them.
SIMPLEAF_LAYERS = LayerChoice(("spliced", "ambiguous"), ("unspliced",))
SIMPLEAF_UNS_KEYS = ("quant_info", "simpleaf_map_info")
# In order of preference: counts, normalized values, moments.
LAYER_CONVENTIONS = (
    VELOCYTO_LAYERS,
    SIMPLEAF_LAYERS,
    LayerChoice(("mature", "ambiguous"), ("nascent",)),  # kb-python, whose ambiguous reads are exonic
    LayerChoice(("mature",), ("nascent",)),
    LayerChoice(("su", "sl"), ("uu", "ul")),  # dynamo, unlabeled and labeled
    LayerChoice(("X_spliced",), ("X_unspliced",)),  # dynamo, normalized
    LayerChoice(("Ms",), ("Mu",)),  # scVelo's moments
    LayerChoice(("M_s",), ("M_u",)),  # dynamo's moments
)
MOMENT_LAYERS = ("Ms", "Mu", "M_s", "M_u")
LAYER_PARAMETERS = ("layer", "spliced", "unspliced")
_SCALING_CHECK_CHUNK_SIZE = 1024  # cells


def resolve_layers(
    adata: AnnData,
    spliced: str | Sequence[str] | None = None,
    unspliced: str | Sequence[str] | None = None,
    layer: str | None = None,
) -> LayerChoice:
    """Resolve the layers to read.

    Explicit arguments take precedence. The rest comes from the first of `LAYER_CONVENTIONS` that `adata` follows. If
    it follows none, the data is expression-only.
    """
    if not isinstance(adata, AnnData):
        raise InputError(f"Expected an AnnData object, got {type(adata).__name__}. Read files with anndata.read_h5ad.")
    arguments = {"spliced": spliced, "unspliced": unspliced, "layer": layer}
    requested = {parameter: _to_name_tuple(value) for parameter, value in arguments.items() if value is not None}
    for parameter, names in requested.items():
        if not names:
            raise InputError(f"`{parameter}` is empty. Name at least one layer, or omit it.", parameters=[parameter])
        for name in names:
            _require_layer(adata, name)

    if "layer" in requested:
        if len(requested) > 1:
            raise InputError(
                "`layer` selects expression-only data, and cannot be combined with `spliced` or `unspliced`.",
                parameters=LAYER_PARAMETERS,
            )
        return LayerChoice(requested["layer"])
    if choice := _match_convention(adata, requested):
        return choice
    if "unspliced" in requested:
        raise InputError(
            f"Found no spliced counts; the layers are: {format_layer_names(adata)}. Select them with `spliced`.",
            parameters=["spliced"],
        )
    return LayerChoice(requested.get("spliced") or (_find_expression_layer(adata),))


def relocate_layers(adata: AnnData, choice: LayerChoice) -> LayerChoice:
    """Return the current location of the counts that a stored run read. It differs if X has been scaled since."""
    available = ("X", "raw.X", *get_layer_names(adata))
    if removed := [name for name in choice.names if name not in available]:
        raise InputError(
            f"The run read the layer {removed[0]!r}, which no longer exists; the layers are: "
            f"{format_layer_names(adata)}. Restore the counts under that name. `anndata.concat` keeps only the layers "
            "that all of its inputs have."
        )
    if choice != LayerChoice(("X",)) or adata.X is None:
        return choice
    fallback = _find_counts_layer(adata) or (None if adata.raw is None else "raw.X")
    if fallback is not None:
        return LayerChoice((fallback,)) if _is_scaled(adata) else choice
    # No choice depends on this check, and reading validates every row. One chunk saves a pass over data on disk.
    if _has_negative_values(adata.X[:_SCALING_CHECK_CHUNK_SIZE], find_gene_features(adata)):
        raise InputError("adata.X was scaled after the run. Store the unscaled values in `raw` or layers['counts'].")
    return choice


def get_layer(adata: AnnData, name: str) -> Any:
    """Return a layer, "X" or "raw.X" in its stored form: dense, sparse, on disk or a Dask array."""
    _require_layer(adata, name)
    if name in get_layer_names(adata):
        return adata.layers[name]
    return adata.X if name == "X" else _align_raw_genes(adata)


def get_layer_names(adata: AnnData) -> list[str]:
    """Return the layer names, without the key None under which anndata lists X."""
    return [name for name in adata.layers if name is not None]


def format_layer_names(adata: AnnData) -> str:
    return ", ".join(map(repr, get_layer_names(adata))) or "none"


def format_layer_sum(layer_names: tuple[str, ...]) -> str:
    return "Layer " + " + ".join(map(repr, layer_names))


def _match_convention(adata: AnnData, requested: dict[str, tuple[str, ...]]) -> LayerChoice | None:
    """Complete the `requested` layers from the first convention that `adata` follows, or return None."""

    def is_requested(convention: LayerChoice) -> bool:
        return convention.spliced == requested.get("spliced") or convention.unspliced == requested.get("unspliced")

    stored_names = _map_conventional_names(adata)
    # The convention of a requested layer is tried first, so that spliced="Ms" is paired with "Mu".
    for convention in sorted(LAYER_CONVENTIONS, key=is_requested, reverse=True):
        spliced = requested.get("spliced") or tuple(stored_names.get(name, "") for name in convention.spliced)
        unspliced = requested.get("unspliced") or tuple(stored_names.get(name, "") for name in convention.unspliced)
        if not all(spliced + unspliced):
            continue
        choice = LayerChoice.from_names(spliced, unspliced)
        if not requested and choice == VELOCYTO_LAYERS and _is_simpleaf_output(adata):
            return SIMPLEAF_LAYERS
        return choice
    return None


def _map_conventional_names(adata: AnnData) -> dict[str, str]:
    """Map each name under which a convention may refer to a matrix to its name in `adata`. Exact case has priority."""
    layer_names = get_layer_names(adata)
    stored_names = {name.lower(): name for name in layer_names} | {name: name for name in layer_names}
    if adata.X is not None:  # zellkonverter moves the first layer to X, and pyroe stores the spliced counts there
        x_name = str(adata.uns.get("X_name", "spliced")).lower()
        stored_names.setdefault("spliced" if x_name in ("counts", "x") else x_name, "X")
    return stored_names


def _is_simpleaf_output(adata: AnnData) -> bool:
    """Detect simpleaf by its metadata in `uns`: like velocyto, it uses these layer names and stores their sum in X."""
    return "ambiguous" in adata.layers and any(key in adata.uns for key in SIMPLEAF_UNS_KEYS)


def _find_expression_layer(adata: AnnData) -> str:
    """Return the "counts" layer if there is one; otherwise "raw.X" if X is scaled; otherwise "X"."""
    if counts_layer := _find_counts_layer(adata):
        return counts_layer
    if adata.X is None:
        raise InputError(
            f"adata.X is empty, and the layers are: {format_layer_names(adata)}. "
            "Select the expression with `layer`, or a pair of layers with `spliced` and `unspliced`.",
            parameters=LAYER_PARAMETERS,
        )
    return "raw.X" if adata.raw is not None and _is_scaled(adata) else "X"


def _find_counts_layer(adata: AnnData) -> str | None:
    if "counts" in adata.layers:
        return "counts"
    return next((name for name in get_layer_names(adata) if name.lower() == "counts"), None)


def _is_scaled(adata: AnnData) -> bool:
    """Return whether X is scaled or corrected. Every row counts: some methods leave the first batch unchanged."""
    return ("std" in adata.var and adata.raw is not None) or _has_negative_values(adata.X, find_gene_features(adata))


def _has_negative_values(matrix: Any, is_gene: np.ndarray) -> bool:
    """Return whether `matrix` [cells, features], in any storage format, is negative in a column of `is_gene`."""
    matrix = prepare_row_access(matrix, "X")
    if sp.issparse(matrix):
        return bool(is_gene[matrix.indices[matrix.data < 0]].any())
    chunk_size = max(matrix.chunksize[0], _SCALING_CHECK_CHUNK_SIZE) if is_dask(matrix) else _SCALING_CHECK_CHUNK_SIZE
    chunks = (read_rows(matrix, slice(start, start + chunk_size)) for start in range(0, matrix.shape[0], chunk_size))
    return any(is_gene[(chunk < 0).nonzero()[1]].any() for chunk in chunks)


def _require_layer(adata: AnnData, name: str) -> None:
    if name in get_layer_names(adata):
        return
    if name not in ("X", "raw.X"):
        raise build_not_found_error("layer", name, get_layer_names(adata))
    if name == "raw.X" and adata.raw is None:
        raise InputError("adata.raw is empty. Select the layer that contains the counts.")
    if name == "X" and adata.X is None:
        raise InputError("adata.X is empty. Select the layer that contains the counts.")


def _align_raw_genes(adata: AnnData) -> Any:
    """Return the columns of `adata.raw.X` that correspond to `adata.var_names`, in that order."""
    raw: Any = adata.raw
    # SeuratDisk replaces `raw.var_names` with integers, and stores the names in the column "_index".
    raw_names = pd.Index(raw.var["_index"]) if "_index" in raw.var else raw.var_names
    if raw_names.equals(adata.var_names):
        return raw.X
    common_indices = np.flatnonzero(raw_names.isin(adata.var_names))
    common_names = raw_names[common_indices]
    if not (common_names.is_unique and adata.var_names.isin(raw_names).all()):
        raise InputError("The genes of adata.raw cannot be matched with adata.var_names. Pass adata.raw.to_adata().")
    matrix = raw.X[:] if adata.isbacked else raw.X
    return matrix[:, common_indices[common_names.get_indexer(adata.var_names)]]


def _to_name_tuple(names: Any) -> tuple[str, ...]:
    return tuple(map(str, to_list(names)))
