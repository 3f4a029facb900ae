"""Concatenate samples into one data set, and keep their annotations."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import chain, count, pairwise
from typing import Any

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from natsort import natsorted

from pseudodiff._errors import InputError
from pseudodiff._input.identifiers import ID_COLUMNS, SYMBOL_COLUMNS, select_columns
from pseudodiff._input.layers import SIMPLEAF_UNS_KEYS, get_layer_names
from pseudodiff._io.gene_names import unify_gene_names

logger = logging.getLogger("pseudodiff")


def concatenate_samples(samples: Mapping[str, AnnData]) -> AnnData:
    """Concatenate `samples`, by name, on their common genes and layers. The samples may be modified.

    `obs["sample"]` names each cell's sample. A single sample is returned unchanged.
    """
    if len(samples) == 1:
        return next(iter(samples.values()))
    with unify_gene_names(samples):
        return _concatenate_by_var_names(samples)


def _concatenate_by_var_names(samples: Mapping[str, AnnData]) -> AnnData:
    adatas = list(samples.values())
    _add_missing_zero_matrices(adatas)
    cell_names = [name for adata in adatas for name in set(adata.obs_names)]
    has_name_collisions = len(set(cell_names)) < len(cell_names)
    merged = anndata.concat(
        samples, index_unique="-" if has_name_collisions else None, uns_merge="unique", pairwise=True
    )
    if merged.n_vars == 0:
        examples = ", ".join(f"{adata.var_names[0]!r} in {name}" for name, adata in samples.items())
        raise InputError(
            f"The inputs share no gene: they have {examples}. To match symbols with IDs, one input needs both, "
            "as in var['gene_ids'] or var['gene_symbols']."
        )

    merged.obs = concatenate_obs(adatas).set_axis(merged.obs_names)
    sample_codes = np.repeat(np.arange(len(adatas)), [adata.n_obs for adata in adatas])
    sample_key = _find_unused_key(("sample", "input"), merged.obs.columns)
    merged.obs[sample_key] = pd.Categorical.from_codes(sample_codes, list(samples))
    _merge_gene_annotations(samples, merged)
    if merged.raw is not None:
        _merge_gene_annotations({name: adata.raw for name, adata in samples.items()}, merged.raw)
    _store_conflicting_uns(samples, merged)
    if losses := _describe_losses(adatas, merged):
        logger.warning("%s", " ".join(losses))
    return merged


def concatenate_obs(adatas: Sequence[AnnData]) -> pd.DataFrame:
    """Concatenate `obs` with an outer join on the columns. Each column gets a dtype that can be saved."""
    tables: list[Any] = [adata.obs for adata in adatas]
    obs = pd.concat(tables, ignore_index=True)
    for key in obs.columns:
        columns = [table[key] for table in tables if key in table]
        if any(isinstance(column.dtype, pd.CategoricalDtype) for column in columns):
            obs[key] = _convert_to_categorical(obs[key], columns)
        elif all(column.dtype.kind == "b" for column in columns) and obs[key].dtype == object:
            obs[key] = obs[key].astype("boolean")
        elif obs[key].dtype == object:  # mixed types, or strings with missing values
            obs[key] = obs[key].map(_format_label, na_action="ignore").astype("category")
    return obs


def _convert_to_categorical(values: pd.Series, columns: Sequence[pd.Series]) -> pd.Categorical:
    """Convert `values`, the concatenation of `columns`. They are ordered if the ordered columns imply a total order."""
    dtypes = [column.astype("category").dtype for column in columns]
    category_lists = [dtype.categories.tolist() for dtype in dtypes]
    if len(set(map(type, chain(*category_lists)))) > 1:
        category_lists = [list(map(_format_label, categories)) for categories in category_lists]
        values = values.astype(object).map(_format_label, na_action="ignore")
    categories = list(dict.fromkeys(chain(*category_lists)))
    orders = [order for order, dtype in zip(category_lists, dtypes, strict=True) if dtype.ordered]
    if orders and (total_order := _find_total_order(categories, orders)):
        return pd.Categorical(values, total_order, ordered=True)
    if all(order == natsorted(order) for order in category_lists):  # the default order of anndata and scanpy
        categories = natsorted(categories)
    return pd.Categorical(values, categories)


def _format_label(label: object) -> str:
    """Convert `label` to a string. 1.0 becomes "1", because missing values turn an integer column into floats."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def _find_total_order(categories: list[Any], orders: list[list[Any]]) -> list[Any] | None:
    """Return the only order of `categories` that agrees with all `orders`, or `None` if there are several or none."""
    edges = {edge for order in orders for edge in pairwise(order)}
    sorter: TopologicalSorter = TopologicalSorter(dict.fromkeys(categories, ()))
    for predecessor, successor in edges:
        sorter.add(successor, predecessor)
    try:
        total_order = list(sorter.static_order())
    except CycleError:
        return None
    return total_order if edges.issuperset(pairwise(total_order)) else None


def _add_missing_zero_matrices(adatas: Sequence[AnnData]) -> None:
    """Add the matrices that only some samples have and whose absence means zero: graphs, and ambiguous counts."""
    graph_keys = dict.fromkeys(key for adata in adatas for key in adata.obsp)
    has_ambiguous = any("ambiguous" in adata.layers for adata in adatas)
    for adata in adatas:
        for key in graph_keys:
            if key not in adata.obsp:
                adata.obsp[key] = sp.csr_matrix((adata.n_obs, adata.n_obs), dtype=np.float32)
        if has_ambiguous and "ambiguous" not in adata.layers:
            adata.layers["ambiguous"] = sp.csr_matrix(adata.shape, dtype=np.float32)


def _merge_gene_annotations(samples: Mapping[str, Any], merged: Any) -> None:
    """Copy `var`, `varm` and `varp` to `merged`. An entry that differs between samples is stored as `KEY-SAMPLE`.

    The arguments are either AnnData objects or their `raw` attributes. A column of IDs or symbols that differs is also
    stored as `KEY`, with the first sample's values, so that genes can still be selected and labeled by it.
    """
    subsets = {}
    for name, sample in samples.items():
        annotations = AnnData(var=sample.var, varm=dict(sample.varm), varp=dict(getattr(sample, "varp", {})))
        has_same_genes = sample.var_names.equals(merged.var_names)
        subsets[name] = annotations if has_same_genes else annotations[:, merged.var_names].copy()
    for container in ("var", "varm", "varp"):
        entries = _group_by_key({name: getattr(subset, container) for name, subset in subsets.items()})
        for key, values in entries.items():
            is_shared = _are_all_equal(values.values())
            if is_shared or (container == "var" and select_columns(pd.Index([key]), ID_COLUMNS + SYMBOL_COLUMNS)):
                getattr(merged, container)[key] = next(iter(values.values()))
            if not is_shared:
                for name, value in values.items():
                    getattr(merged, container)[f"{key}-{name}"] = value


def _store_conflicting_uns(samples: Mapping[str, AnnData], merged: AnnData) -> None:
    """Store each `uns` entry that differs between samples as `uns["inputs"][SAMPLE][KEY]`."""
    entries_by_sample: dict[str, dict[str, Any]] = {}
    for key, values in _group_by_key({name: adata.uns for name, adata in samples.items()}).items():
        if _are_all_equal(values.values()):
            continue
        for name, value in values.items():
            entries_by_sample.setdefault(name, {})[key] = value
        if key in SIMPLEAF_UNS_KEYS:  # their presence selects simpleaf's layer convention
            merged.uns[key] = values
    if entries_by_sample:
        merged.uns[_find_unused_key(("inputs",), merged.uns)] = entries_by_sample


def _group_by_key(containers: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Transpose {sample name: {key: value}} to {key: {sample name: value}}."""
    groups: dict[str, dict[str, Any]] = {}
    for name, container in containers.items():
        for key, value in container.items():
            groups.setdefault(key, {})[name] = value
    return groups


def _are_all_equal(values: Iterable[Any]) -> bool:
    return all(_is_equal(first, second) for first, second in pairwise(values))


def _is_equal(first: Any, second: Any) -> bool:
    """Compare two scalars, arrays, tables or nested mappings by value. Missing values equal each other."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_is_equal(first[key], second[key]) for key in first)
    if sp.issparse(first) and sp.issparse(second):
        return first.shape == second.shape and not (first != second).nnz
    first = np.asarray(first)
    second = np.asarray(second)
    if first.shape != second.shape or first.dtype.names != second.dtype.names:
        return False
    if first.dtype.names:
        return all(_is_equal(first[field], second[field]) for field in first.dtype.names)
    is_present = ~np.asarray(pd.isna(first))
    return np.array_equal(~is_present, pd.isna(second)) and np.array_equal(first[is_present], second[is_present])


def _find_unused_key(preferred_keys: tuple[str, ...], used_keys: Collection[str]) -> str:
    """Return the first unused key of `preferred_keys`, or else the last one with a number appended."""
    numbered_keys = (f"{preferred_keys[-1]}_{number}" for number in count(2))
    return next(key for key in chain(preferred_keys, numbered_keys) if key not in used_keys)


def _describe_losses(adatas: Sequence[AnnData], merged: AnnData) -> list[str]:
    """Return one sentence each on dropped genes, dropped matrices, lost category orders and joined embeddings."""
    sentences = []
    all_genes = {name for adata in adatas for name in adata.var_names}
    if dropped_gene_count := len(all_genes) - merged.n_vars:
        sentences.append(f"Using the {merged.n_vars} genes that all inputs share, and dropping {dropped_gene_count}.")
    if dropped_matrices := set().union(*map(_get_matrix_names, adatas)) - _get_matrix_names(merged):
        sentences.append(f"Dropping the matrices that some inputs lack: {', '.join(sorted(dropped_matrices))}.")
    if unordered_keys := set().union(*map(_get_ordered_keys, adatas)) - _get_ordered_keys(merged):
        sentences.append(
            f"The inputs do not determine one order of the categories of {', '.join(sorted(unordered_keys))}. "
            "To keep the order, store all categories in each input."
        )
    if len(merged.obsm):
        sentences.append(
            f"Concatenated the inputs' {', '.join(merged.obsm)}. "
            "Embeddings that were computed separately are not comparable."
        )
    return sentences


def _get_matrix_names(adata: AnnData) -> set[str]:
    names = {*get_layer_names(adata), *adata.obsm}
    if adata.raw is not None:
        names.add("raw")
    return names


def _get_ordered_keys(adata: AnnData) -> set[str]:
    return {str(key) for key, dtype in adata.obs.dtypes.items() if getattr(dtype, "ordered", False)}
