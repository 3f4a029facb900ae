"""Simulated splicing dynamics, on which the models are pretrained."""

from pseudodiff.simulation.experiment import Simulation, simulate
from pseudodiff.simulation.prior import Prior

__all__ = ["Prior", "Simulation", "simulate"]
