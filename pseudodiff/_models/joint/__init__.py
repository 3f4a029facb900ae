"""The joint model: one pseudotime per cell, inferred from all genes. The entry point is `sampling.infer_posterior`."""
