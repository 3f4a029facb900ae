"""The tables that the HTML report and `pseudodiff run --tables` share."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff import get, tl
from pseudodiff._errors import InputError
from pseudodiff._input.gene_sets import match_gene_sets
from pseudodiff._input.lookup import build_not_found_error, get_obs_column, resolve_cell_mask
from pseudodiff._logs import filter_logs
from pseudodiff._results.curves import resolve_module_lineages
from pseudodiff._results.fates import get_lineage_label_column, has_tree, read_fates
from pseudodiff._results.mapping import NOVELTY_THRESHOLD
from pseudodiff._results.pseudotime import TRAJECTORY_SUPPORT_THRESHOLD, PseudotimeResult, format_tool_call, read_result
from pseudodiff._results.real_time import get_default_time_key
from pseudodiff._results.selection import get_group_labels
from pseudodiff._stats.association import FDR_THRESHOLD

type TableOrError = pd.DataFrame | str  # a string is the reason why the table is unavailable

NO_TRAJECTORY_MESSAGE = "Omitted, because these cells may not lie on a trajectory."
N_LEADING_GENES = 3
_QUANTILE_COLUMNS = {"time_median": 0.5, "time_q10": 0.1, "time_q90": 0.9}


@dataclass(frozen=True)
class ReportDesign:
    """The `obs` columns with the groups, conditions and replicates, the control condition, and gene sets."""

    groupby: str | None = None
    condition: str | None = None
    control: Any = None
    sample_key: str | None = None
    gene_sets: pd.DataFrame | None = field(default=None, compare=False)  # from `parse_gene_sets`

    def __post_init__(self) -> None:
        if self.condition is None and self.control is not None:
            raise InputError(
                "`control` applies only to a comparison. Specify the column of conditions with `condition`.",
                parameters=["control", "condition"],
            )

    def validate(self, adata: AnnData, cell_indices: np.ndarray) -> ReportDesign:
        """Check the columns on `cell_indices`, and return the design with `control` resolved to its category.

        No stored result is needed, so this can run before inference.
        """
        for column in (self.groupby, self.sample_key):
            if column is not None:
                get_group_labels(adata, column, cell_indices)
        if self.gene_sets is not None:
            match_gene_sets(adata, self.gene_sets, np.ones(adata.n_vars, bool))
        if self.condition is None:
            return self
        conditions = get_group_labels(adata, self.condition, cell_indices)
        categories = {str(category): category for category in conditions.categories}
        if len(categories) < 2:
            raise InputError(
                f"`condition`: obs[{self.condition!r}] must have at least two conditions; it has {list(categories)}.",
                parameters=["condition"],
            )
        requested_control = next(iter(categories)) if self.control is None else self.control
        control_mask = resolve_cell_mask(adata, {self.condition: requested_control})
        control_name = str(get_obs_column(adata, self.condition)[control_mask].iloc[0])
        if control_name not in categories:
            raise build_not_found_error(f"cell with {self.condition} =", control_name, categories)
        return replace(self, control=categories[control_name])


def _cache_table_property(compute_table: Callable[[Any], TableOrError]) -> cached_property[TableOrError]:
    """Make a cached property whose value is a message if there is no trajectory or an `InputError` is raised."""

    @wraps(compute_table)
    def try_compute_table(tables: ReportTables) -> TableOrError:
        if not tables.has_trajectory:
            return NO_TRAJECTORY_MESSAGE
        try:
            return compute_table(tables)
        except InputError as error:
            return str(error)

    return cached_property(try_compute_table)


@dataclass
class ReportTables:
    """The tables of one run, each computed on first access. `adata` is not modified."""

    adata: AnnData
    key: str
    design: ReportDesign
    result: PseudotimeResult = field(init=False)

    def __post_init__(self) -> None:
        self.result = read_result(self.adata, self.key)
        self.design = self.design.validate(self.adata, self.result.valid_cell_indices)

    @property
    def has_trajectory(self) -> bool:
        return self.result.trajectory_support >= TRAJECTORY_SUPPORT_THRESHOLD

    @property
    def groupby(self) -> str | None:
        """The `obs` column with the groups: `design.groupby`, or by default the column with the tree's nodes."""
        if self.design.groupby is not None or not has_tree(self.adata, self.key):
            return self.design.groupby
        column = get_lineage_label_column(self.adata, self.key)
        return column if column in self.adata.obs.columns else self.result.keys.branch

    @property
    def time_key(self) -> str | None:
        """The `obs` column with the collection times of `tl.real_time` or of the run, if it exists."""
        column = get_default_time_key(self.adata, self.result)
        return column if column in self.adata.obs.columns else None

    @cached_property
    def is_novel(self) -> np.ndarray | None:
        """Whether each cell is unlike all reference cells, [valid cells]. `None` unless cells were mapped."""
        novelty = self._get_valid_cell_values(self.result.keys.novelty)
        return None if novelty is None else novelty > NOVELTY_THRESHOLD

    @_cache_table_property
    def fates(self) -> TableOrError:
        """Fate probabilities, with one row per cell."""
        if self.result.keys.fates in self.adata.obsm:
            return read_fates(self.adata, self.key).rename_axis("cell")
        if self.is_novel is not None:
            return "The reference has no fate probabilities to transfer to these cells."
        return f"No lineages are stored. Run {format_tool_call('lineages', self.key, option='key')} first."

    @_cache_table_property
    def tree(self) -> TableOrError:
        """The edges of the lineage tree, indexed by child node."""
        if isinstance(self.fates, str):
            return self.fates
        edges = get.tree(self.adata, key=self.key)
        return edges.set_index("child") if len(edges) else "The cells form one lineage without branches."

    @_cache_table_property
    def groups(self) -> TableOrError:
        """Cell count, pseudotime quantiles and mean probabilities of each group, sorted by median pseudotime."""
        if self.groupby is None:
            return "No column of groups was specified."
        cell_indices = self.result.valid_cell_indices
        groups = get_group_labels(self.adata, self.groupby, cell_indices)
        grouped_pseudotime = pd.Series(self.result.mean[cell_indices]).groupby(groups, observed=True)
        quantiles = {name: grouped_pseudotime.quantile(level) for name, level in _QUANTILE_COLUMNS.items()}
        table = pd.DataFrame({"n_cells": grouped_pseudotime.size(), **quantiles})

        cell_values = {
            "start": self._get_valid_cell_values(self.result.keys.root_probability),
            "novel_share": self.is_novel,
        }
        if not isinstance(self.fates, str):
            cell_values |= {f"fate_{name}": column.to_numpy()[cell_indices] for name, column in self.fates.items()}
        available_values = {name: values for name, values in cell_values.items() if values is not None}
        group_means = pd.DataFrame(available_values, range(len(cell_indices))).groupby(groups, observed=True).mean()
        return table.join(group_means).sort_values("time_median").rename_axis("group")

    @_cache_table_property
    def ranked_genes(self) -> TableOrError:
        return tl.rank_genes(self.adata, key=self.key).rename_axis("gene")

    @_cache_table_property
    def driver_genes(self) -> TableOrError:
        """The driver genes of every lineage that has enough cells for the test."""
        if isinstance(self.fates, str):
            return self.fates
        if self.fates.shape[1] < 2:
            return "There is only one lineage, so there are no lineages to compare."
        lineage_tables = {}
        last_error = ""
        for lineage in self.fates:
            try:
                lineage_tables[lineage] = tl.driver_genes(
                    self.adata, lineage, sample_key=self.design.sample_key, key=self.key
                )
            except InputError as error:
                last_error = str(error)
        if not lineage_tables:
            return last_error
        return pd.concat(lineage_tables, names=["lineage", "gene"]).reset_index("lineage")

    @cached_property
    def lineage_names(self) -> list[str | None]:
        """The lineages that have a trend of their own, or `[None]` for all cells."""
        return resolve_module_lineages(self.adata, self.result, None, None)

    @cached_property
    def leading_genes(self) -> dict[str | None, list[str]]:
        """The top upregulated drivers by lineage. Without any, the top dynamic genes under the key `None`."""
        if not isinstance(self.driver_genes, str):
            drivers = self.driver_genes.query(f"q_value < {FDR_THRESHOLD} and log_fold_change > 0")
            if len(drivers):
                by_lineage = drivers.groupby("lineage", sort=False)
                return {str(name): list(table.index[:N_LEADING_GENES]) for name, table in by_lineage}
        if isinstance(self.ranked_genes, str):
            return {}
        return {None: list(self.ranked_genes.query("direction != 'flat'").index[: 2 * N_LEADING_GENES])}

    @_cache_table_property
    def modules(self) -> TableOrError:
        table = tl.gene_modules(self.adata, key=self.key).rename_axis("gene")
        return table if len(table) else "There are no modules, because no gene changes along pseudotime."

    @_cache_table_property
    def gene_sets(self) -> TableOrError:
        """The trend of each gene set in each lineage, sorted by decreasing effect size."""
        if self.design.gene_sets is None:
            return "No gene sets were specified."
        lineage_tables = {
            name or "all cells": tl.gene_set_trends(self.adata, self.design.gene_sets, name, key=self.key)
            for name in self.lineage_names
        }
        table = pd.concat(lineage_tables, names=["lineage"]).reset_index("lineage")
        return table.sort_values("effect_size", ascending=False, kind="stable")

    @_cache_table_property
    def replicates(self) -> TableOrError:
        return self._run_contrast(tl.compare, per_sample=True).reset_index("sample")

    @_cache_table_property
    def pseudotime_contrast(self) -> TableOrError:
        return self._run_contrast(tl.compare).rename(columns={"reference": "control"}).rename_axis("condition")

    @_cache_table_property
    def abundance_contrast(self) -> TableOrError:
        return self._insert_control_column(self._run_contrast(tl.compare_abundance)).set_index("condition")

    @_cache_table_property
    def fate_contrast(self) -> TableOrError:
        if isinstance(self.fates, str):
            return self.fates
        if self.fates.shape[1] < 2:
            return "There is only one fate, so there are no fate proportions to compare."
        return self._insert_control_column(self._run_contrast(tl.compare_fates))

    @_cache_table_property
    def gene_contrast(self) -> TableOrError:
        return self._insert_control_column(self._run_contrast(tl.compare_genes)).rename_axis("gene")

    def _run_contrast(self, tool: Callable[..., pd.DataFrame], **options: Any) -> pd.DataFrame:
        design = self.design
        if design.condition is None:
            raise InputError("No column of conditions was specified.")
        return tool(
            self.adata,
            design.condition,
            sample_key=design.sample_key,
            reference=design.control,
            key=self.key,
            **options,
        )

    def _insert_control_column(self, table: pd.DataFrame) -> pd.DataFrame:
        table.insert(1, "control", self.design.control)
        return table

    def _get_valid_cell_values(self, column: str) -> np.ndarray | None:
        """Return `obs[column]` for the cells that have a pseudotime, or `None` if the column does not exist."""
        if column not in self.adata.obs.columns:
            return None
        return get_obs_column(self.adata, column).to_numpy(float)[self.result.valid_cell_indices]


def suppress_duplicate_logs() -> AbstractContextManager[None]:
    """Log each message only once. Every tool logs the run's diagnostic warning, and a report calls many tools."""
    logged_messages: set[str] = set()

    def is_first_occurrence(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_duplicate = message in logged_messages
        logged_messages.add(message)
        return not is_duplicate

    return filter_logs(is_first_occurrence)
