"""Statistics of posterior pseudotime samples. The functions operate on arrays, not on AnnData objects."""
