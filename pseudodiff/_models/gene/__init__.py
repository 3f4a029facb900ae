"""The per-gene model of the paper: pseudotime from a single gene. The entry point is `sampling.sample_gene`."""
