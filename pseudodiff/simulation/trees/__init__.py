"""Experiments with a known lineage tree, on which the lineage model is trained and evaluated."""
