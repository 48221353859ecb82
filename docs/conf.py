"""Sphinx settings. The build uses no network."""

import doctest
import inspect
import pkgutil

from sphinx.util.docutils import SphinxDirective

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


class Api(SphinxDirective):
    """``.. api:: OWNER`` documents the members of that module or class that its body names."""

    required_arguments = 1
    has_content = True

    def run(self):
        (path,) = self.arguments
        owner = pkgutil.resolve_name(path)
        module, _, prefix = path.rpartition(".") if inspect.isclass(owner) else (path, "", "")
        lines = [f".. currentmodule:: {module}"]
        for name in " ".join(self.content).split():
            member = getattr(owner, name)
            if prefix:
                kind = "method" if inspect.isroutine(member) else "property"
                lines.append(f".. auto{kind}:: {prefix}.{name}")
            elif inspect.isclass(member):
                lines.append(f".. autoclass:: {name}")
                if added := added_members(member):
                    lines[-1] += f"\n   :members: {', '.join(added)}"
            else:
                lines.append(f".. autofunction:: {name}")
        return self.parse_text_to_nodes("\n\n".join(lines))


def added_members(cls):
    """List the public members of ``cls`` that are neither torch's nor those of every container."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("tensordict")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    if issubclass(cls, tensordict.TensorCollection):
        names -= set(dir(tensordict.TensorDictBase))
    return sorted(names)


def setup(app):
    app.add_directive("api", Api)
