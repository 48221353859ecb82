"""The public names and signatures, and what counts as breaking them.

``hatch run snapshot`` runs this file, to record in ``tests/meta/public_api.json`` the names that
the user docs show: those of the API reference, and those that the examples import.
There a function is its signature, and a class is a dict of its members. In such a dict, ``"()"``
is the constructor, and ``"*"`` names an earlier class whose members it also has.
"""

import ast
import importlib
import inspect
import json
import pkgutil
import re
from inspect import Parameter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SNAPSHOT = ROOT / "tests" / "meta" / "public_api.json"
USER_DOCS = ("README.md", "packages/*/README.md", "docs/*.rst", "docs/examples/*.py")
PACKAGES = (
    "tensordict_keys",
    "tensordict_core",
    "tensordict_typed",
    "tensordict_consolidate",
    "tensordict",
)
ATTRIBUTE = "attribute"
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def module_names():
    """List every module of the five packages, private ones included."""
    names = []
    for package in PACKAGES:
        found = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
        names += [package, *(info.name for info in found if not info.name.endswith(".__main__"))]
    return names


def public_objects():
    """Map the dotted name of each export of each public module to the object."""
    paths = dict.fromkeys(
        [*module_names(), *importlib.import_module("tensordict._exports").EXPORTS]
    )
    modules = [importlib.import_module(path) for path in paths if "._" not in path]
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in sorted(getattr(module, "__all__", ()))
        if not name.startswith("_")
    }


def listed_names():
    """Return the dotted name of all that an ``api`` directive (see docs/conf.py) documents."""
    pages = [path.read_text(encoding="utf-8") for path in ROOT.glob("docs/api/*.rst")]
    directives = re.findall(r"\.\. api:: (\S+)\n\n((?: .*\n)+)", "\n".join(pages))
    return {f"{owner}.{name}" for owner, names in directives for name in names.split()}


def imported_names():
    """Return the dotted name of all that an example in the user docs imports from this project."""
    pages = [path.read_text(encoding="utf-8") for docs in USER_DOCS for path in ROOT.glob(docs)]
    imports = re.findall(r"from (tensordict[\w.]*) import (\([^)]*\)|[\w, ]+)", "\n".join(pages))
    return {
        f"{module}.{name}"
        for module, names in imports
        for name in re.findall(r"\w+", re.sub(r" as \w+", "", names))
    }


def documented_objects():
    """Act as ``public_objects``, for the names that the user docs show."""
    shown = listed_names() | imported_names()
    return {name: obj for name, obj in public_objects().items() if name in shown}


def is_ours(obj):
    return str(getattr(obj, "__module__", "")).partition(".")[0] in PACKAGES


def public_members(cls):
    """Map the public names that this project gives ``cls`` to their definitions."""
    members = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        members |= {name: value for name, value in vars(base).items() if not name.startswith("_")}
    return dict(sorted(members.items()))


def describe_callable(function, *, bound=False):
    """Spell a signature without annotations. A default that is not a plain constant is ``...``."""
    parameters = list(inspect.signature(function).parameters.values())
    if bound and parameters and parameters[0].kind in POSITIONAL:
        del parameters[0]
    plain = []
    for parameter in parameters:
        default = parameter.default
        if default is not Parameter.empty and type(default) not in (bool, int, str, type(None)):
            finite = type(default) is float and abs(default) < float("inf")
            default = default if finite else ...
        plain.append(parameter.replace(annotation=Parameter.empty, default=default))
    return str(inspect.Signature(plain)).replace("=Ellipsis", "=...")


def describe_class(cls):
    constructors = [method for method in (cls.__init__, cls.__new__) if is_ours(method)]
    members = {"()": describe_callable(constructors[0], bound=True)} if constructors else {}
    for name, value in public_members(cls).items():
        function = value.__func__ if isinstance(value, classmethod | staticmethod) else value
        members[name] = (
            describe_callable(function, bound=not isinstance(value, staticmethod))
            if inspect.isfunction(function)
            else ATTRIBUTE
        )
    return members


def describe(objects):
    api = {}
    for name, obj in objects.items():
        if inspect.isclass(obj):
            api[name] = describe_class(obj)
        else:
            is_callable = inspect.isfunction(obj) or inspect.ismethod(obj)
            api[name] = describe_callable(obj) if is_callable else ATTRIBUTE
    return api


def shorten(api):
    """Replace the members that a class repeats from an earlier one by that class's name."""
    short, classes = dict(api), {}
    for name, members in api.items():
        if not isinstance(members, dict):
            continue
        for other, inherited in classes.items():
            if inherited.keys() <= members.keys():
                own = {key: value for key, value in members.items() if inherited.get(key) != value}
                short[name] = min(short[name], {"*": other, **own}, key=len)
        classes[name] = members
    return short


def expand(short):
    api = {}
    for name, entry in short.items():
        if isinstance(entry, dict) and "*" in entry:
            entry = api[entry["*"]] | {key: value for key, value in entry.items() if key != "*"}
        api[name] = entry
    return api


def parse(signature):
    """Return ``{name: (kind, default)}``, in order. A default is its source text, or ``None``."""
    arguments = ast.parse(f"def _{signature}: ...").body[0].args
    positional = [(argument, Parameter.POSITIONAL_ONLY) for argument in arguments.posonlyargs]
    positional += [(argument, Parameter.POSITIONAL_OR_KEYWORD) for argument in arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    named = positional + [(argument, Parameter.KEYWORD_ONLY) for argument in arguments.kwonlyargs]
    parameters = {
        argument.arg: (kind, default and ast.unparse(default))
        for (argument, kind), default in zip(named, defaults + arguments.kw_defaults, strict=True)
    }
    if arguments.vararg:
        parameters["*"] = (Parameter.VAR_POSITIONAL, None)
    if arguments.kwarg:
        parameters["**"] = (Parameter.VAR_KEYWORD, None)
    return parameters


def keeps_calls(old, new):
    """Tell whether every call that the signature ``old`` accepts means the same under ``new``."""
    before, after = parse(old), parse(new)
    positions = [name for name, (kind, _) in after.items() if kind in POSITIONAL]
    matched = set()
    for position, (name, (kind, default)) in enumerate(before.items()):
        if kind in POSITIONAL:
            if position >= len(positions):
                return False
            if kind is Parameter.POSITIONAL_ONLY:
                name = positions[position]
            elif positions[position] != name:
                return False
        if name not in after or after[name][0] not in (kind, Parameter.POSITIONAL_OR_KEYWORD):
            return False
        if default is not None and after[name][1] != default:
            return False
        matched.add(name)
    # A new positional parameter would take a value that used to go to *args.
    if "*" in before and len(positions) != sum(kind in POSITIONAL for kind, _ in before.values()):
        return False
    added = [after[name] for name in after.keys() - matched]
    return all(default is not None or kind in VARIADIC for kind, default in added)


def breaks(old, new, prefix=""):
    """List what a program written against the API ``old`` could no longer do with ``new``."""
    found = []
    for name, before in old.items():
        after = new.get(name)
        if after is None:
            found.append(f"{prefix}{name} is gone")
        elif isinstance(before, dict) and isinstance(after, dict):
            found += breaks(before, after, f"{prefix}{name}.")
        # A built-in function is recorded as an attribute, and may become one of ours.
        elif before != after and (prefix or before != ATTRIBUTE):
            signatures = all(isinstance(side, str) and side[0] == "(" for side in (before, after))
            if not (signatures and keeps_calls(before, after)):
                found.append(f"{prefix}{name} changed from {before} to {after}")
    return found


def breaks_in(objects, old):
    """Act as ``breaks`` on live objects. A member that a base of torch's provides is not gone."""
    new = describe(objects)
    for name, members in new.items():
        if isinstance(members, dict) and isinstance(old.get(name), dict):
            kept = {key: value for key, value in old[name].items() if hasattr(objects[name], key)}
            new[name] = kept | members
    return breaks(old, new)


def recorded():
    return expand(json.loads(SNAPSHOT.read_text(encoding="utf-8")))


if __name__ == "__main__":
    current = describe(documented_objects())
    for problem in breaks_in(public_objects(), recorded()) if SNAPSHOT.exists() else ():
        print(f"Recording a break: {problem}")
    SNAPSHOT.write_text(json.dumps(shorten(current), indent=1) + "\n", encoding="utf-8")
    print(f"Recorded {len(current)} names in {SNAPSHOT}")
