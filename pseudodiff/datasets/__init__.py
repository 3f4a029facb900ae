"""Example data: a simulation that works offline, and public data sets that are downloaded and cached."""

from pseudodiff.datasets._public import bone_marrow, dentate_gyrus, gastrulation_erythroid, pancreas
from pseudodiff.datasets._simulated import simulated

__all__ = ["bone_marrow", "dentate_gyrus", "gastrulation_erythroid", "pancreas", "simulated"]
