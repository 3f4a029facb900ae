"""Preprocessing. Optional: `tl.pseudotime` takes raw counts."""

from pseudodiff.pp._recipe import recipe

__all__ = ["recipe"]
