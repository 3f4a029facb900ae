"""Validate an AnnData object and the arguments of a call, and convert them to counts and model conditioning."""
