"""Connects AnnData objects to the models: context selection, blockwise readout and reference mapping."""
