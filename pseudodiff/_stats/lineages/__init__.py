"""Lineage trees from posterior samples of pseudotime: their edges, fate probabilities and driver genes."""
