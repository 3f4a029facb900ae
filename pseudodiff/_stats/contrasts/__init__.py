"""Contrasts between conditions. Cells are aggregated by replicate, and the replicate is the unit of every test."""
