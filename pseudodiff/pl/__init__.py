"""Plotting functions. All accept `ax`, `show` and `save`, as in scanpy."""

from pseudodiff.pl._compare import compare
from pseudodiff.pl._direction import direction
from pseudodiff.pl._embedding import embedding
from pseudodiff.pl._gene_modules import gene_modules
from pseudodiff.pl._gene_trends import gene_trends
from pseudodiff.pl._group_order import group_order
from pseudodiff.pl._heatmap import heatmap
from pseudodiff.pl._phase_uncertainty import phase_uncertainty
from pseudodiff.pl._real_time import real_time
from pseudodiff.pl._tree import tree

__all__ = [
    "compare",
    "direction",
    "embedding",
    "gene_modules",
    "gene_trends",
    "group_order",
    "heatmap",
    "phase_uncertainty",
    "real_time",
    "tree",
]
