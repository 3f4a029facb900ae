"""Tools: pseudotime inference, and the analyses that use its posterior samples."""

from pseudodiff.tl._circular_pseudotime import circular_pseudotime
from pseudodiff.tl._compare import compare
from pseudodiff.tl._compare_abundance import compare_abundance
from pseudodiff.tl._compare_fates import compare_fates
from pseudodiff.tl._compare_genes import compare_genes
from pseudodiff.tl._compare_timing import compare_timing
from pseudodiff.tl._driver_genes import driver_genes
from pseudodiff.tl._gene_modules import gene_modules
from pseudodiff.tl._gene_order import gene_order
from pseudodiff.tl._gene_pseudotime import gene_pseudotime
from pseudodiff.tl._gene_set_trends import gene_set_trends
from pseudodiff.tl._group_order import group_order
from pseudodiff.tl._ingest import ingest
from pseudodiff.tl._lineages import lineages
from pseudodiff.tl._pseudotime import pseudotime
from pseudodiff.tl._rank_genes import rank_genes
from pseudodiff.tl._real_time import real_time
from pseudodiff.tl._to_cellrank import to_cellrank
from pseudodiff.tl._transition_matrix import transition_matrix
from pseudodiff.tl._velocity import velocity

__all__ = [
    "circular_pseudotime",
    "compare",
    "compare_abundance",
    "compare_fates",
    "compare_genes",
    "compare_timing",
    "driver_genes",
    "gene_modules",
    "gene_order",
    "gene_pseudotime",
    "gene_set_trends",
    "group_order",
    "ingest",
    "lineages",
    "pseudotime",
    "rank_genes",
    "real_time",
    "to_cellrank",
    "transition_matrix",
    "velocity",
]
