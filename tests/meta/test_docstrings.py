"""Every public name is documented, and every example in a docstring or a README runs."""

import doctest
import importlib
import inspect
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import REPOSITORY, public_api

FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
GUIDES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("packages/*/README.md")])


def has_examples(module_name):
    return b">>> " in Path(find_spec(module_name).origin).read_bytes()


def definitions():
    """Yield the name and docstring of each public class, function, method and property."""
    for name, obj in public_api.public_objects().items():
        if not public_api.is_ours(obj):
            continue
        if inspect.isfunction(obj):
            yield name, obj.__doc__
        elif inspect.isclass(obj):
            yield name, obj.__doc__
            for member, value in public_api.public_members(obj).items():
                if inspect.isroutine(value) or isinstance(value, property):
                    yield f"{obj.__name__}.{member}", inherited_docstring(obj, member)


def inherited_docstring(cls, member):
    overridden = [vars(base)[member] for base in cls.__mro__ if member in vars(base)]
    return next((value.__doc__ for value in overridden if value.__doc__), None)


def test_every_public_name_has_a_docstring():
    docstrings = dict(definitions())
    assert "TensorDict.select" in docstrings
    assert [name for name, docstring in docstrings.items() if not docstring] == []


def run(tests):
    runner = doctest.DocTestRunner(optionflags=FLAGS, verbose=False)
    report = []
    for test in tests:
        runner.run(test, out=report.append, clear_globs=False)
    assert not runner.failures, "".join(report)


@pytest.mark.parametrize("name", [name for name in public_api.module_names() if has_examples(name)])
def test_docstring_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Empty globals: an example must import what it uses, as a reader's copy would have to.
    run(doctest.DocTestFinder().find(importlib.import_module(name), globs={}))


@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: str(path.relative_to(REPOSITORY)))
def test_markdown_examples_run(guide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in guide.read_text(encoding="utf-8").split("```python\n")[1:]:
        code = block.partition("```")[0]
        if code.startswith(">>> "):
            test = doctest.DocTestParser().get_doctest(code, namespace, guide.name, str(guide), 0)
            run([test])
            namespace = test.globs
        else:
            exec(code, namespace)
