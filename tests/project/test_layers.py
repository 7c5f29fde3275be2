"""Imports run one way. Those inside functions, and those for types alone, count too."""

import ast
import graphlib
import importlib.util
import re
import sys

from asgi_recorder._apis import DIALECTS
from tests.support.parts import ROOT

# A module may import from its own part, and from those before it.
LAYERS = [
    "_common",
    "_runtime",
    "_wire",
    "_apis",
    "_record",
    "_cost",
    "_build",
    "_settings",
    "_conversations",
    "_recordings",
    "_store",
    "_files",
    "_exports",
    "_outputs",
    "_capture",
    "_playback",
    "_reader",
    "_web",
    "_recorder",
    "_middleware",
    "__init__",
    "_replay",
    "_proxy",
    "transport",
    "client",
    "_cli",
    "__main__",
]
NEED_EXTRAS = [
    "_common.server",
    "_store.redis",
    "_store.postgres",
    "_files.postgres",
    "_cost.list_prices",
    "_outputs.otel",
    "_playback.cassettes",
    "_outputs.prometheus",
    "_replay",
    "_proxy",
    "transport",
    "client",
    "_cli",
    "__main__",
]
OPTIONAL_CODINGS = {"brotli", "zstandard"}

FILES = {
    ".".join(file.relative_to(base).with_suffix("").parts).removesuffix(".__init__"): file
    for base, package in ((ROOT, "asgi_recorder"), (ROOT / "engine", "gguf_engine"))
    for file in (base / package).rglob("*.py")
}


def imported(module, file):
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{source}.{alias.name}" for alias in node.names]
            yield from (name if name in FILES else source for name in names)


IMPORTS = {module: set(imported(module, file)) for module, file in FILES.items()}


def package_of(module):
    return module.partition(".")[0]


def part_of(module):
    return [*module.split("."), "__init__"][1]


def imports_of(package):
    return [(module, name) for module, names in IMPORTS.items() if package_of(module) == package for name in names]


def test_the_recorders_imports_run_one_way_and_its_core_needs_three_packages():
    allowed = {*sys.stdlib_module_names, "anyio", "orjson", "starlette", *OPTIONAL_CODINGS}
    for module, name in imports_of("asgi_recorder"):
        assert package_of(name) not in ("gguf_engine", "example_app", "tests"), (module, name)
        if package_of(name) == "asgi_recorder":
            assert LAYERS.index(part_of(name)) <= LAYERS.index(part_of(module)), (module, name)
        else:
            assert package_of(name) in allowed or module.partition(".")[2].startswith((*NEED_EXTRAS,)), (module, name)


def test_what_run_loads_into_other_pythons_and_nothing_else_has_relative_imports():
    """Those have neither our dependencies nor our package's name."""
    loaded, waiting = set(), ["asgi_recorder._cli.run.python.start"]
    while waiting:
        loaded.add(module := waiting.pop())
        waiting += {name for name in IMPORTS[module] if package_of(name) not in sys.stdlib_module_names} - loaded
    absolute = {module for module, file in FILES.items() if re.search(r"^ *from asgi_recorder", file.read_text(), re.M)}
    relative = {module for module, file in FILES.items() if re.search(r"^ *from \.", file.read_text(), re.M)}
    assert relative and relative <= loaded and not absolute & loaded


def test_no_imports_form_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) > set(FILES)


def test_at_most_six_private_modules_lie_outside_a_folder():
    assert 0 < len(list((ROOT / "asgi_recorder").glob("_[a-z]*.py"))) <= 6


def test_the_engine_uses_only_the_recorders_public_names_and_the_common_layer():
    names = {name for _, name in imports_of("gguf_engine")}
    assert {part_of(name) for name in names if package_of(name) == "asgi_recorder"} == {"__init__", "_common"}
    assert not {"example_app", "tests"} & set(map(package_of, names))


def test_nothing_outside_the_dialects_names_an_api():
    named = re.compile("|".join(f'"{name}"' for name in DIALECTS))
    outside = [module for module in FILES if package_of(module) == "asgi_recorder" and part_of(module) != "_apis"]
    naming = {(module, name) for module in outside for name in named.findall(FILES[module].read_text())}
    assert naming == {
        ("asgi_recorder._cli.run.remarks", '"ollama"'),  # the name of a program
        ("asgi_recorder._exports.transcript", '"embeddings"'),  # the heading of vectors
        *((f"asgi_recorder._playback.{name}", '"interactions"') for name in ("cassettes", "sources")),  # vcrpy's key
    }
