"""What each release of vLLM and SGLang has at the places that its adapter touches.

    make snapshots                           # every supported release
    make snapshots ARGS="vllm==0.36.0 ..."   # these; or give the paths of wheels

It reads a wheel's source without importing it, so it needs no GPU and none of the engine's
dependencies. A snapshot maps each path to its parameters, or to null if the release lacks it.
"""

import ast
import functools
import importlib
import importlib.metadata
import importlib.util
import json
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from graphlife.engine.hook_points import parameters_of
from tests.support.engines import sglang_attributes, vllm_attributes

FORMAT = 1
FOLDER = Path(__file__).with_name("engine-snapshots")

ATTRIBUTES = {"vllm": vllm_attributes.ATTRIBUTES, "sglang": sglang_attributes.ATTRIBUTES}


def releases_of(engine):
    return importlib.import_module(f"graphlife_{engine}.releases")


def hook_point_paths(engine):
    return [path for point in releases_of(engine).ALL_HOOK_POINTS for path in point.paths]


def attribute_paths(engine):
    return [
        f"{holder}{'.' if ':' in holder else ':'}{name}"
        for holder, names in ATTRIBUTES[engine].items()
        for name in names.split()
    ]


def load(engine, release):
    snapshot = json.loads((FOLDER / f"{engine}-{release}.json").read_text())
    if snapshot["format"] != FORMAT:
        raise ValueError(f"{engine} {release} has format {snapshot['format']}: run make snapshots")
    return snapshot


class Source:
    """Finds definitions, through imports and base classes. ``read`` gives a file, or ``None``."""

    def __init__(self, read):
        self._read = read
        self._module = functools.cache(self._parse)

    def find(self, path):
        module, _, dotted = path.partition(":")
        first, *members = dotted.split(".")
        found = self._global(module, first)
        for member in members:
            found = found and self._member(*found, member)
        return found and found[1]

    def _parse(self, module):
        """The package that its relative imports start from, and its statements."""
        stem = module.replace(".", "/")
        for name, package in (
            (f"{stem}.py", module.rpartition(".")[0]),
            (f"{stem}/__init__.py", module),
        ):
            if (text := self._read(name)) is not None:
                return package, list(_statements(ast.parse(text)))
        return module, []

    def _global(self, module, name):
        package, statements = self._module(module)
        for node in statements:
            if name in _names_bound_by(node):
                return module, node
        for node in (node for node in statements if isinstance(node, ast.ImportFrom)):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                if origin == module or (alias.asname or alias.name) not in (name, "*"):
                    continue
                if found := self._global(origin, name if alias.name == "*" else alias.name):
                    return found
        return None

    def _member(self, module, holder, name):
        for node in _statements(holder):
            if name in _names_bound_by(node):
                return module, node
        for node in ast.walk(holder):
            is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_set and ast.unparse(node) == f"self.{name}":
                return module, node
        bases = (self._global(module, ast.unparse(base)) for base in getattr(holder, "bases", ()))
        return next(filter(None, (self._member(*base, name) for base in bases if base)), None)


def _statements(scope):
    for node in scope.body + getattr(scope, "orelse", []):
        yield from _statements(node) if isinstance(node, ast.If | ast.Try) else [node]


def _names_bound_by(node):
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
    return [ast.unparse(target) for target in targets]


def _parameters(function):
    if function is None:
        return None
    given = function.args
    every = (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg)
    return " ".join(parameter.arg for parameter in every if parameter)


def take(engine, release, read):
    source = Source(read)
    return {
        "format": FORMAT,
        "engine": engine,
        "release": release,
        "seams": {path: _parameters(source.find(path)) for path in hook_point_paths(engine)},
        "missing_attributes": [path for path in attribute_paths(engine) if not source.find(path)],
    }


def differences(engine):
    """Where the installed release, as imported, is not what its snapshot says."""
    stored = load(engine, releases_of(engine).installed())
    imported = {path: parameters_of(path) for path in hook_point_paths(engine)}
    seams = stored["seams"].items()
    expected = {path: None if text is None else text.split() for path, text in seams}
    found = {path: names for path, names in imported.items() if names != expected[path]}
    files = importlib.metadata.distribution(engine).locate_file("")
    again = take(engine, stored["release"], functools.partial(_read_in, files))
    return found | {key: value for key, value in again.items() if value != stored[key]}


def _read_in(folder, name):
    return (folder / name).read_bytes() if (folder / name).exists() else None


def write(wheel):
    engine, release = wheel.name.split("-")[:2]
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        snapshot = take(engine, release, lambda name: archive.read(name) if name in names else None)
    path = FOLDER / f"{engine}-{release}.json"
    path.write_text(json.dumps(snapshot, indent=1) + "\n")
    print(path)


def main(wanted):
    supported = (f"{e}=={release}" for e in ATTRIBUTES for release in releases_of(e).TESTED)
    for each in wanted or supported:
        if each.endswith(".whl"):
            write(Path(each))
            continue
        with tempfile.TemporaryDirectory() as folder:
            options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
            subprocess.run([sys.executable, "-m", "pip", "download", *options, each], check=True)
            write(*Path(folder).glob("*.whl"))


if __name__ == "__main__":
    main(sys.argv[1:])
