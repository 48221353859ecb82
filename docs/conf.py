"""Sphinx settings. The build uses no network."""

import doctest

import tensordict

project = "tensordict"
author = "The contributors to this project"
release = tensordict.__version__

extensions = ["sphinx.ext.autodoc", "sphinx.ext.doctest", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]

html_theme = "furo"
html_title = "tensordict"
html_show_copyright = False

autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
napoleon_numpy_docstring = False
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

# Unlike Sphinx's default, this also compares the message of an expected exception.
doctest_default_flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
# Each page runs in an empty folder of its own, so that examples can write files by plain names.
doctest_global_setup = """
import os as _os, tempfile as _tempfile
_origin, _scratch = _os.getcwd(), _tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
_os.chdir(_scratch.name)
"""
doctest_global_cleanup = """
_os.chdir(_origin)
_scratch.cleanup()
"""
