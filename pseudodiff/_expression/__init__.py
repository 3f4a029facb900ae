"""Expression for the tools and plots after inference: normalized, batch-corrected and averaged over neighbors."""
