"""Retrieve stored results as pandas objects."""

from pseudodiff.get._fates import fates
from pseudodiff.get._gene_pseudotime import gene_pseudotime
from pseudodiff.get._gene_trends import gene_trends
from pseudodiff.get._tree import tree

__all__ = ["fates", "gene_pseudotime", "gene_trends", "tree"]
