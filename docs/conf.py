"""Sphinx's settings. The site's root is the repository's, so the pages' links hold on the site and in a clone alike."""

import re

import rl

project, release = "plain-rl", rl.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.viewcode"]
root_doc, include_patterns = "docs/index", ["README.md", "CHANGELOG.md", "docs/*.md", "docs/*.rst"]
html_theme, html_show_copyright = "furo", False
myst_enable_extensions, myst_heading_anchors = ["dollarmath"], 4
default_role = "code"
autodoc_default_options = {"members": True, "member-order": "bysource", "show-inheritance": True}
autodoc_typehints, autodoc_inherit_docstrings, autodoc_preserve_defaults = "none", False, True


def keep_bars(app, what, name, member, options, lines):
    """Docstrings have formulas, as in pi(a|s), and a bar is markup in reStructuredText."""
    lines[:] = [re.sub(r"(`.*?`)|\|", lambda found: found[1] or r"\|", line) for line in lines]


def setup(app):
    app.connect("autodoc-process-docstring", keep_bars)
