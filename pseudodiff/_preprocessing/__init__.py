"""Preprocessing of arrays and tensors, shared by training, inference and the downstream tools."""
