"""Sphinx settings. The build uses no network."""

import pseudodiff

project = "pseudodiff"
author = "The pseudodiff developers"
copyright = author
release = pseudodiff.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
templates_path = ["_templates"]
default_role = "literal"  # docstrings quote code in single backticks

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_google_docstring = False
napoleon_custom_sections = [("Returns", "notes_style")]

html_theme = "furo"
html_title = f"pseudodiff {release}"
