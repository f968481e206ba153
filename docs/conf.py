"""Sphinx settings."""

from sktemporal_causal import __version__

project = "sktemporal_causal"
release = __version__
copyright = author = "The sktemporal_causal developers"
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc"]
exclude_patterns = ["_build"]
html_theme = "furo"
myst_heading_anchors = 3
default_role = "literal"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
numpydoc_show_class_members = False


def skip_metadata_routing(app, what, name, member, skip, options):
    """Leave out the methods that scikit-learn generates, and documents itself."""
    return skip or name.endswith("_request") or name == "get_metadata_routing"


def setup(app):
    app.connect("autodoc-skip-member", skip_metadata_routing)
