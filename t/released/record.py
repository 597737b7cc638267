"""Records what a release offers to programs, so that tests can hold later versions to it.

    python t/released/record.py CHECKOUT t/released/RELEASE

CHECKOUT is a checkout of the release. The folder gets its Python interface (`python.json`), its
commands (`commands.json`), and the objects of `samples.py` as it pickles them (`samples.pickle`).
A folder is written once, at its release. `test_released_interface.py` describes today's code
with the same functions, and compares the two.
"""

import ast
import importlib
import inspect
import json
import os
import pickle
import pkgutil
import re
import sys
import textwrap
from pathlib import Path

# Python adds these to classes by itself, and they differ between its versions.
_IMPLICIT = re.compile(r"__(annotat\w+|class_getitem|getnewargs|replace|init|new|subclasshook)__")


def is_public(path):
    return path.split(".")[0] == "flux" and "._" not in path


def _is_ours(thing):
    return thing.__module__.startswith("flux")


def _literal(value):
    """The text of plain data, which is the same in every run. None for anything else."""
    if isinstance(value, (set, frozenset)):
        return repr(sorted(value))
    if isinstance(value, (int, float, str, bytes, tuple, list, dict, type(None))):
        return repr(value)
    return None


def _parameters(function):
    """The name and kind of each parameter, and then its default if it has one."""
    described = []
    for name, parameter in inspect.signature(function).parameters.items():
        described.append([name, parameter.kind.name])
        if name == "userid" and parameter.default == os.getuid():
            described[-1].append("os.getuid()")
        elif parameter.default is not parameter.empty:
            described[-1].append(_literal(parameter.default))
    return described


def _assigned_attributes(method):
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    except OSError:  # It is generated, as a named tuple's methods are.
        return []
    return [
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if getattr(node.value, "id", "") == "self" and not node.attr.startswith("_")
    ]


def _describe_member(cls, name):
    member = inspect.getattr_static(cls, name)
    if isinstance(member, (classmethod, staticmethod)):
        return {"kind": type(member).__name__, "parameters": _parameters(getattr(cls, name))}
    if inspect.isfunction(getattr(cls, name)):
        is_operator = name.startswith("__") and name != "__call__"
        return {
            "kind": "method",
            "async": inspect.iscoroutinefunction(member),
            **({} if is_operator else {"parameters": _parameters(getattr(cls, name))[1:]}),
        }
    if isinstance(member, property):
        return {"kind": "property", **({"settable": True} if member.fset else {})}
    if (value := _literal(member)) is not None:
        return {"kind": "constant", "value": value}
    return {"kind": "attribute"}


def members(cls):
    """What a class has from our own code, inherited or not."""
    described = {}
    for base in filter(_is_ours, cls.__mro__):
        for name, member in vars(base).items():
            if inspect.isfunction(member):
                for attribute in _assigned_attributes(member):
                    described.setdefault(attribute, {"kind": "attribute"})
            is_operator = name.endswith("__") and inspect.isfunction(member)
            if (is_operator and not _IMPLICIT.fullmatch(name)) or not name.startswith("_"):
                described[name] = _describe_member(cls, name)
    return described


def describe(thing):
    if inspect.ismodule(thing):
        return {"kind": "module"}
    if isinstance(thing, type) and not hasattr(thing, "__origin__"):
        constructor = thing.__init__ if inspect.isfunction(thing.__init__) else thing.__new__
        # Private classes of ours, and those of the standard library's internals, may change.
        bases = [b.__name__ for b in thing.__mro__[1:-1] if _is_named_base(b)]
        return {"kind": "class", "bases": bases, "parameters": _parameters(constructor)[1:]}
    if inspect.isfunction(thing):
        return {"kind": "function", "parameters": _parameters(thing)}
    if (value := _literal(thing)) is not None:
        return {"kind": "constant", "value": value}
    return {"kind": "type"}


def _is_named_base(base):
    return base.__name__[0] != "_" and base.__module__ != "typing"


def _public_names(module):
    """All but the names that it merely imports from private modules or from other packages."""
    borrowed = set()
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                source = getattr(node, "module", alias.name)
                if not is_public(source) and alias.asname != alias.name:
                    borrowed.add(alias.asname or alias.name.split(".")[0])
    borrowed -= set(getattr(module, "__all__", ()))
    return [name for name in dir(module) if name[0] != "_" and name not in borrowed]


def python_interface():
    """Descriptions by ``MODULE``, ``MODULE:NAME`` and ``MODULE:CLASS.MEMBER``."""
    import flux

    paths = ["flux", *(found.name for found in pkgutil.walk_packages(flux.__path__, "flux."))]
    modules = {path: importlib.import_module(path) for path in paths if is_public(path)}
    # Some modules have no file, such as flux.job.JobID.
    described = {path: {"kind": "module"} for path in sys.modules if is_public(path)}
    first_names = {}
    for path, module in modules.items():
        for name in _public_names(module):
            thing, key = getattr(module, name), f"{path}:{name}"
            described[key] = describe(thing)
            if described[key]["kind"] not in ("class", "function"):
                continue
            if first_names.setdefault(thing, key) != key:
                described[key] = {"same_as": first_names[thing]}
            elif isinstance(thing, type):
                described |= {f"{key}.{member}": d for member, d in members(thing).items()}
    return described


def _help(words):
    """What ``flux WORDS --help`` prints. A fork is several times quicker than a new Python."""
    from flux_cmd.main import main

    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.dup2(writer, 1)
            sys.argv = ["flux", *words, "--help"]
            main()
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader) as output:
        text = output.read()
    if os.waitpid(child, 0)[1]:
        raise RuntimeError(f"flux {' '.join(words)} --help failed")
    return text


def commands(words=()):
    """Descriptions by ``flux COMMAND`` and ``flux COMMAND -OPTION``, read from ``--help``."""
    import typer  # noqa: F401  (The forks then need not import it.)

    path, text = " ".join(["flux", *words]), _help(words)
    described = {path: {"kind": "command"}}
    options = text.partition("\nOptions:\n")[2]
    for names, value in re.findall(r"(?m)^  (-[\w-]+(?:, -[\w-]+)*) ?(\S*)", options):
        takes = "an optional value" if value[:1] == "[" else "a value" if value else "nothing"
        option = {"kind": "option", "takes": takes, "spellings": names.split(", ")}
        if value.startswith("<") and "|" in value:
            option["choices"] = value.strip("<>").split("|")
        described |= {f"{path} {name}": option for name in option["spellings"]}
    if not words or text.startswith(f"Usage: {path} COMMAND"):
        for name in re.findall(r"(?m)^  (\w[\w-]*)  ", text):
            described |= commands([*words, name])
    return described


def _write(path, described):
    rows = (f"{json.dumps(key)}: {json.dumps(described[key])}" for key in sorted(described))
    path.write_text("{\n" + ",\n".join(rows) + "\n}\n")


def record(checkout, folder):
    sys.path[:0] = [
        str(checkout / part) for part in ("common", "client", "broker", "modules", "cmd")
    ]
    from samples import samples

    folder.mkdir()
    _write(folder / "python.json", python_interface())
    _write(folder / "commands.json", commands())
    pickles = {name: pickle.dumps(sample) for name, sample in samples().items()}
    (folder / "samples.pickle").write_bytes(pickle.dumps(pickles))


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
