"""Until it is asked to do more, the recorder loads little and changes nothing. Each test has a new interpreter."""

import json
import subprocess
import sys

USE = """
import asgi_recorder
apps = asgi_recorder.RecorderMiddleware(None), asgi_recorder.RecorderMiddleware(None, recorder=asgi_recorder.Recorder())
"""

# What the three dependencies load for themselves, such as Starlette's optional form parser, is not ours.
LOADED = """
import json, sys
import anyio, orjson, starlette.requests, starlette.responses
before = set(sys.modules)
{use}
print(json.dumps(sorted({{name.partition(".")[0] for name in set(sys.modules) - before}})))
"""

CHANGED = """
import concurrent.futures.thread, json, logging, os, signal, sys, threading, types, warnings
import aiohttp, anyio, httpx, httpx2, orjson, starlette.requests, starlette.responses, urllib3

def attributes():
    found = {{}}
    for name, module in list(sys.modules.items()):
        for key, value in list(vars(module).items()) if name != "__main__" else ():
            found[f"{{name}}.{{key}}"] = value
            if issubclass(type(value), type):
                found |= {{f"{{name}}.{{key}}.{{member}}": item for member, item in vars(value).items()}}
    return found

def state():
    return {{
        "import hooks": [*sys.meta_path, *sys.path_hooks, *sys.path],
        "environment": dict(os.environ),
        "threads": threading.enumerate(),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": [logging.root.level, *logging.root.handlers],
        "warnings": list(warnings.filters),
    }}

def is_code(value):
    return callable(value) or isinstance(value, (property, classmethod, types.ModuleType))

def changed():
    new, new_state = attributes(), state()
    replaced = [name for name, value in old.items() if is_code(value) and new.get(name) is not value]
    return replaced + [name for name in old_state if old_state[name] != new_state[name]]

old, old_state = attributes(), state()
{use}
by_default = changed()
recorder = asgi_recorder.Recorder(outbound=True)
print(json.dumps([by_default, changed()]))
"""


def report(script):
    command = (sys.executable, "-c", script.format(use=USE))
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_only_the_standard_library_and_three_dependencies_are_loaded():
    allowed = {*sys.stdlib_module_names, "anyio", "orjson", "starlette"} - {"sqlite3", "_sqlite3"}
    unlisted = ("_sysconfigdata", "__mp_main__")  # the standard library's, too
    assert [name for name in report(LOADED) if name not in allowed and not name.startswith(unlisted)] == [
        "asgi_recorder"
    ]


def test_nothing_is_patched_unless_outbound_calls_are_asked_for():
    by_default, when_asked = report(CHANGED)
    assert by_default == []
    assert {name.partition(".")[0] for name in when_asked} >= {"aiohttp", "httpx", "httpx2", "urllib3", "import hooks"}
