"""Reference mapping: the pseudotime of query cells on the scale of a stored run."""
