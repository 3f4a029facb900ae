"""The tables of a complete analysis, and the HTML report that presents them."""
