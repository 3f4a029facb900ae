"""Closed curves through the cells, and the evidence that the cells form a cycle."""
