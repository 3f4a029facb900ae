"""Readers for R objects in .rds files. They need no R installation, and evaluate no R code."""
