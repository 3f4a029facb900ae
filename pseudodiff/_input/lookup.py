"""Look up the genes, cells and columns that the user specifies."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._errors import InputError, LabelSelection
from pseudodiff._input.identifiers import (
    FEATURE_TYPE_COLUMNS,
    NO_MATCH,
    GeneIdentifiers,
    is_gene_feature_type,
    select_columns,
)

# Cell names, a boolean mask, the name of a boolean `obs` column, or {column: label or labels}.
CellSpec = str | Iterable[Any] | Mapping[str, Any]
# One boolean per cell or gene, or the name of a boolean column.
MaskSpec = str | Iterable[bool]

SYMBOL_TABLE_COLUMN = "gene_symbol"
MAX_LISTED_NAMES = 12  # in an error message
_MAX_SUGGESTIONS = 5
_MAX_FUZZY_CANDIDATES = 100_000  # difflib is slow


def to_list(values: Any) -> list[Any]:
    """Convert a scalar or an iterable to a list. A string is a scalar."""
    return list(values) if pd.api.types.is_list_like(values) else [values]


def build_not_found_error(description: str, name: Any, available: Iterable[Any]) -> InputError:
    """Build the error "No <description> <name>". It lists the available names or, of many, the closest matches."""
    names = list(dict.fromkeys(map(str, available)))
    if len(names) <= MAX_LISTED_NAMES:
        heading = "Available"
    elif matches := _find_close_matches(str(name), names):
        heading = "Closest matches"
        names = matches
    else:
        heading = f"First {_MAX_SUGGESTIONS} of {len(names):,} available"
        names = names[:_MAX_SUGGESTIONS]
    listing = ", ".join(map(repr, names)) or "none"
    return InputError(f"No {description} {str(name)!r}. {heading}: {listing}.")


def find_gene_features(adata: AnnData) -> np.ndarray:
    """Return the mask [n_vars] of genes: the features that `var["feature_types"]` does not mark as another type."""
    is_gene = np.ones(adata.n_vars, bool)
    for column in select_columns(adata.var.columns, FEATURE_TYPE_COLUMNS):
        is_gene &= is_gene_feature_type(get_var_column(adata, column))
    return is_gene


def read_gene_identifiers(adata: AnnData, gene_symbols: str | None = None) -> GeneIdentifiers:
    """Return the names of the genes of `adata`. `gene_symbols` is the user's choice of a symbol column."""
    if gene_symbols is not None:
        get_var_column(adata, gene_symbols)  # validates the name
    return GeneIdentifiers.from_var(read_var(adata), find_gene_features(adata), gene_symbols)


def read_var(adata: AnnData) -> pd.DataFrame:
    """Return `adata.var`, loaded into memory."""
    return _load_frame(adata.var)


def get_gene_indices(adata: AnnData, genes: str | Iterable[str], gene_symbols: str | None = None) -> np.ndarray:
    """Return the indices of `genes`, given as names, IDs or symbols. Raise InputError if one is absent or ambiguous."""
    names = _to_name_series(genes)
    if names.empty:
        raise InputError("The list of genes is empty.")
    identifiers = read_gene_identifiers(adata, gene_symbols)
    candidates = identifiers.find_candidates(names, ignore_case=False).sort_values(["name", "gene"])
    n_candidates = np.bincount(candidates["name"], minlength=len(names))
    if (n_candidates == 0).any():
        raise _build_unknown_gene_error(adata, identifiers, names[n_candidates == 0].iloc[0])
    if (n_candidates > 1).any():
        index = (n_candidates > 1).argmax()
        raise _build_ambiguous_gene_error(adata, names[index], candidates["gene"][candidates["name"] == index])
    return candidates["gene"].to_numpy(copy=True)


def has_gene(adata: AnnData, name: str, gene_symbols: str | None = None) -> bool:
    """Return whether `name` refers to at least one gene."""
    identifiers = read_gene_identifiers(adata, gene_symbols)
    return not identifiers.find_candidates(_to_name_series(name), ignore_case=False).empty


def match_genes(adata: AnnData, names: Iterable[str], gene_symbols: str | None = None) -> np.ndarray:
    """Return the gene index of each of `names`, in any letter case, or `NO_MATCH` if it is absent or ambiguous."""
    name_series = _to_name_series(names)
    matches = read_gene_identifiers(adata, gene_symbols).match_names(name_series)
    indices = np.full(len(name_series), NO_MATCH)
    indices[matches["name"]] = matches["gene"]
    return indices


def get_gene_labels(adata: AnnData, gene_symbols: str | None = None) -> pd.Index:
    """Return plot labels [n_vars]: "symbol (ID)" if `var_names` are IDs, or the unique symbols of `gene_symbols`."""
    labels = adata.var_names.to_numpy(object, copy=True)
    symbols = read_gene_identifiers(adata, gene_symbols).find_symbols()
    if symbols is not None:
        names = adata.var_names[symbols.index]
        is_sufficient = ~symbols.duplicated(keep=False) & (gene_symbols is not None)
        labels[symbols.index] = [
            symbol if omit_name else format_gene_label(name, symbol)
            for symbol, name, omit_name in zip(symbols, names, is_sufficient, strict=True)
        ]
    return pd.Index(labels)


def format_gene_label(name: str, symbol: Any) -> str:
    """Return "symbol (name)", or `name` if `symbol` is missing or the same."""
    return name if pd.isna(symbol) or symbol == name else f"{symbol} ({name})"


def add_gene_symbols(table: pd.DataFrame, adata: AnnData, gene_symbols: str | None = None) -> pd.DataFrame:
    """Return `table`, whose index holds `var_names`, with a column of symbols if those are IDs."""
    symbols = read_gene_identifiers(adata, gene_symbols).find_symbols()
    if symbols is None:
        return table
    symbols = symbols.set_axis(adata.var_names[symbols.index])
    symbols = symbols[~symbols.index.duplicated()]
    return table.assign(**{SYMBOL_TABLE_COLUMN: symbols.reindex(table.index).array})


def get_obs_column(adata: AnnData, key: str) -> pd.Series:
    """Return `adata.obs[key]`, loaded into memory."""
    return _get_column(adata, "obs", key)


def get_var_column(adata: AnnData, key: str) -> pd.Series:
    """Return `adata.var[key]`, loaded into memory."""
    return _get_column(adata, "var", key)


def resolve_cell_mask(adata: AnnData, spec: CellSpec) -> np.ndarray:
    """Return the nonempty boolean mask [cells] that `spec` selects. The columns of a mapping are combined by AND."""
    if isinstance(spec, Mapping):
        mask = np.full(adata.n_obs, bool(spec))
        for key, labels in spec.items():
            mask &= _match_labels(get_obs_column(adata, key), to_list(labels), key)
    elif isinstance(spec, str) and spec not in adata.obs_names:
        if spec not in adata.obs.columns:
            raise _build_unknown_cell_error(adata, spec)
        mask = resolve_boolean_mask(adata, "obs", spec)
    elif all(isinstance(value, str) for value in to_list(spec)):
        mask = np.zeros(adata.n_obs, bool)
        mask[_get_cell_indices(adata.obs_names, to_list(spec))] = True
    elif pd.api.types.infer_dtype(to_list(spec)) == "boolean":
        mask = resolve_boolean_mask(adata, "obs", spec)
    else:
        raise InputError(
            "Select cells by name, by a boolean mask or as {'column': 'label'}. For an index, pass adata.obs_names[i]."
        )
    if not mask.any():
        raise InputError("The selection matches no cell.")
    return mask


def resolve_boolean_mask(adata: AnnData, axis: str, spec: str | Iterable[Any]) -> np.ndarray:
    """Return a boolean array along `axis` ("obs" or "var"). A Series with a string index is aligned by that index."""
    names = getattr(adata, f"{axis}_names")
    values = _get_column(adata, axis, spec) if isinstance(spec, str) else spec
    if isinstance(values, pd.Series) and not values.index.equals(names) and values.index.inferred_type == "string":
        if not (values.index.is_unique and names.isin(values.index).all()):
            raise InputError(f"The mask's index does not match adata.{axis}_names. Pass an array in that order.")
        values = values.reindex(names)
    mask = np.asarray(values)
    inferred_type = pd.api.types.infer_dtype(mask.ravel(), skipna=False)
    if inferred_type != "boolean":
        raise InputError(
            f"A mask must contain only True and False, or name such a column of adata.{axis}; "
            f"got {inferred_type} values."
        )
    if mask.shape != names.shape:
        raise InputError(f"The mask has shape {mask.shape}, but adata.{axis} has {len(names):,} rows.")
    return mask.astype(bool)


def _find_close_matches(name: str, candidates: list[str]) -> list[str]:
    """Return the candidates that are most similar to `name`, ignoring case."""
    by_lowercase = {candidate.lower(): candidate for candidate in candidates[:_MAX_FUZZY_CANDIDATES]}
    return [by_lowercase[match] for match in get_close_matches(name.lower(), by_lowercase, n=_MAX_SUGGESTIONS)]


def _get_column(adata: AnnData, axis: str, key: str) -> pd.Series:
    table = getattr(adata, axis)
    if not isinstance(key, str) or key not in table.columns:
        raise build_not_found_error(f"adata.{axis} column", key, table.columns)
    frame = _load_frame(table[[key]])
    if frame.shape[1] > 1:
        raise InputError(f"adata.{axis} has {frame.shape[1]} columns named {key!r}. Rename or drop all but one.")
    return frame[key]


def _load_frame(table: Any) -> pd.DataFrame:
    return table if isinstance(table, pd.DataFrame) else table.to_memory()  # lazy after `read_lazy`


def _to_name_series(names: str | Iterable[str]) -> pd.Series:
    return pd.Series(list(map(str, to_list(names))), dtype=str)


def _build_unknown_gene_error(adata: AnnData, identifiers: GeneIdentifiers, name: str) -> InputError:
    if name in adata.var_names:
        return InputError(f"{name!r} is not a gene: adata.var gives it a feature type other than gene expression.")
    symbols = identifiers.find_symbols()
    return build_not_found_error("gene named", name, [*([] if symbols is None else symbols), *identifiers.var_names])


def _build_ambiguous_gene_error(adata: AnnData, name: str, gene_indices: pd.Series) -> InputError:
    candidates = adata.var_names[gene_indices.to_numpy()]
    listing = ", ".join(map(repr, candidates[:MAX_LISTED_NAMES]))
    remedy = "Pass one of these." if candidates.is_unique else "Run adata.var_names_make_unique() first."
    return InputError(f"Several genes are named {name!r}: {listing}. {remedy}")


def _get_cell_indices(index: pd.Index, names: list[Any]) -> np.ndarray:
    if not names:
        raise InputError("The list of cells is empty.")
    indices, unmatched = index.get_indexer_non_unique(pd.Index(names, dtype=object))
    if len(unmatched):
        raise build_not_found_error("cell named", names[unmatched[0]], index)
    if len(indices) > len(names):
        duplicate = index[index.duplicated() & index.isin(names)][0]
        raise InputError(f"Several cells are named {duplicate!r}. Run adata.obs_names_make_unique() first.")
    return indices


def _match_labels(column: pd.Series, labels: list[Any], key: str) -> np.ndarray:
    """Return the mask [cells] of `labels`, compared as text and then as numbers: cluster 3 may be 3, 3.0 or "3"."""
    codes, categories = pd.factorize(column)
    category_names = np.array([str(category) for category in categories], object)
    selected_codes: list[int] = []
    for label in labels:
        is_match = category_names == str(label)
        if not is_match.any():
            is_match = pd.to_numeric(category_names, errors="coerce") == pd.to_numeric(str(label), errors="coerce")
        if not is_match.any():
            raise build_not_found_error(f"cell with {key} =", label, category_names)
        selected_codes.extend(np.flatnonzero(is_match))
    return np.isin(codes, selected_codes)


def _build_unknown_cell_error(adata: AnnData, name: str) -> InputError:
    """Suggest the mapping syntax if `name` is a group label, which is the most likely mistake."""
    for key in adata.obs.columns.unique():
        labels = get_obs_column(adata, key).drop_duplicates().astype(str)
        if (labels == name).any():
            selection = LabelSelection(key, name)
            return InputError(
                f"No cell named {name!r}. For the group of that name, pass {selection}.", parameters=[selection]
            )
    return build_not_found_error("cell named", name, adata.obs_names)
