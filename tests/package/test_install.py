"""Installs the project as a stranger would. `scripts/test-package` runs these; the git URL gives the last commit."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.asgi import recorded
from tests.support.models import demo_model, llama2_style_model
from tests.support.parts import ROOT, program
from tests.support.postgres import fresh_database
from tests.support.servers import free_port, serve
from tests.support.valkey import Valkey

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PYTHONS = [
    line.split()[-1] for line in PROJECT["classifiers"] if line.startswith("Programming Language :: Python :: 3.")
]
FULLY_TESTED = [PYTHONS[0], *PYTHONS[-2:]]
"""The oldest and the two newest. Those between them get only the core, which keeps the run short."""
THEIRS = {"idna", "sniffio", "typing-extensions"}

pytestmark = pytest.mark.timeout(1800)


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result.stdout


def uv(*arguments):
    return run(sys.executable, "-m", "uv", "--no-config", *arguments)


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """Gives a Python that has exactly these requirements.

    Each version has one environment, and its bytecode is kept outside it. So a package is compiled once, however often
    it is removed and installed again.
    """
    folder = tmp_path_factory.mktemp("environments")

    def install(version, *requirements):
        if not (folder / version).exists():
            is_this_one = version == "{}.{}".format(*sys.version_info)
            uv("venv", "--python", sys.executable if is_this_one else program(f"python{version}"), folder / version)
        uv("pip", "install", "--python", folder / version, "--exact", "--upgrade", *requirements)
        return folder / version / "bin" / "python"

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPYCACHEPREFIX", str(folder / "bytecode"))
        yield install
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder, ROOT)  # an sdist, and the wheel from that
    (wheel,) = folder.glob("*.whl")
    (sdist,) = folder.glob("*.tar.gz")
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": f"git+{ROOT.as_uri()}"}


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    with (
        serve(recorded()[1], lifespan="off") as service,
        Valkey(tmp_path_factory.mktemp("valkey")) as valkey,
        fresh_database() as postgres,
    ):
        yield {
            "service": service,
            "redis": valkey.url,
            "postgres": postgres,
            "model": str(demo_model()),
            "old_model": str(llama2_style_model()),
        }


def installs():
    """Each of those gets the core and all extras at once, and a share of the extras by themselves."""
    extras = [name for name in PROJECT["optional-dependencies"] if name != "all"]
    for index, version in enumerate(FULLY_TESTED):
        cases = [("git", "core"), *(("wheel", name) for name in ("core", *extras[index :: len(FULLY_TESTED)], "all"))]
        if index == 0:
            cases.append(("git", "all"))
        yield from (pytest.param(version, *case, marks=pytest.mark.xdist_group(version)) for case in cases)
    for version in PYTHONS[1:-2]:
        yield pytest.param(version, "wheel", "core", marks=pytest.mark.xdist_group(version))


@pytest.mark.parametrize(("version", "source", "extra"), list(installs()))
def test_each_extra_works_by_itself(version, source, extra, install, sources, given, tmp_path):
    python = install(version, f"asgi-recorder{'' if extra == 'core' else f'[{extra}]'} @ {sources[source]}")
    if extra == "core":
        names = {package["name"] for package in json.loads(uv("pip", "list", "--python", python, "--format", "json"))}
        assert names - THEIRS == {"asgi-recorder", "anyio", "orjson", "starlette"}
    arguments = ("everything" if extra == "all" else extra, json.dumps(given | {"port": str(free_port())}))
    isolated = "-I", "-X", f"pycache_prefix={os.environ['PYTHONPYCACHEPREFIX']}"
    run(python, *isolated, Path(__file__).with_name("user.py"), *arguments, cwd=tmp_path, timeout=240)


@pytest.mark.xdist_group(PYTHONS[0])
def test_an_old_pip_installs_an_extra_from_a_local_git_url(install, sources):
    """pip 23.2 refuses `git+file:///PATH` after a name, so the README names a host."""
    # uv installs the dependencies, which is quicker. pip still resolves them.
    python = install(PYTHONS[0], "pip==23.2.1", "hatchling", f"asgi-recorder[cli] @ {sources['wheel']}")
    uv("pip", "uninstall", "--python", python, "asgi-recorder")
    requirement = f"asgi-recorder[cli] @ {ROOT.as_uri().replace('file://', 'git+file://localhost')}"
    run(python, "-m", "pip", "install", "--no-build-isolation", "--no-index", "--no-compile", requirement)
    assert "proxy" in run(python.with_name("asgi-recorder"), "--help")


INSTALLERS = ("pip", "pipx", "uv tool")
SOURCES = ("sdist", "wheel", "git")


@pytest.mark.parametrize(("installer", "source"), list(zip(INSTALLERS, SOURCES, strict=True)))
def test_an_installer_gives_a_command_that_records_a_program(installer, source, sources, given, tmp_path):
    requirement = f"asgi-recorder[cli] @ {sources[source].replace('git+file://', 'git+file://localhost')}"
    home, bin = tmp_path / "home", tmp_path / "bin"
    places = {"PIPX_HOME": home, "PIPX_BIN_DIR": bin, "PIPX_MAN_DIR": home, "UV_TOOL_DIR": home, "UV_TOOL_BIN_DIR": bin}
    options = {"cwd": tmp_path, "env": os.environ | {name: str(path) for name, path in places.items()}}
    if installer == "pip":
        uv("venv", "--seed", "--python", sys.executable, home)
        run((bin := home / "bin") / "pip", "install", "--no-compile", requirement, **options)
    else:
        run(sys.executable, "-m", *installer.split(), "install", "--python", sys.executable, requirement, **options)
    # The program is of another environment than the command.
    url = f"{given['service']}/v1/chat/completions"
    call = f"import httpx2; httpx2.post({url!r}, json={{'model': 'from-a-tool'}}, trust_env=False)"
    run(bin / "asgi-recorder", "run", "--database", "calls.db", "--", sys.executable, "-c", call, **options)
    assert json.loads(run(bin / "asgi-recorder", "list", "--file", "calls.db", **options))["model"] == "from-a-tool"
    assert PROJECT["version"] in run(bin / "asgi-recorder", "--version")


TEST_TOOLS = (
    "pytest",
    "pytest-asyncio",
    "pytest-timeout",
    "uvicorn",
    "uvloop",
    "brotli",
    "zstandard",
    "openai",
    "anthropic",
    "redis",
    "psycopg[binary]",
    "psutil",
    "genai-prices",
    "prometheus-client",
)
CORE_TESTS = [
    *(f"tests/{name}" for name in ("common", "wire", "folding", "dialects", "records", "capture", "web")),
    *(
        "tests/store/test_memory.py",
        "tests/store/sqlite/test_format.py",
        "tests/outputs/test_on_record.py",
        "tests/test_privacy.py",
        "tests/test_settings.py",
    ),
    "--ignore=tests/capture/test_transport.py",
    *("-m", "not slow"),
]


@pytest.mark.xdist_group(PYTHONS[0])
def test_the_recorders_tests_pass_at_the_oldest_dependencies(install, sources):
    """`scripts/coverage` runs them on the newest Python, with the pinned ones."""
    python = install(PYTHONS[0], sources["wheel"], *TEST_TOOLS, "trio<0.22", "httpx<0.27")
    # Afterwards and by force, since the tests' own tools ask for a newer anyio than they use here.
    floors = [requirement.replace(">=", "==") for requirement in PROJECT["dependencies"]]
    uv("pip", "install", "--python", python, "--no-deps", *floors)
    # That Starlette cannot route to a mount under today's uvicorn with a root path, with or without us.
    unroutable = "test_recording_and_the_feed_work_under_a_root_path_and_a_mount[/api-/llm]"
    needs_cli = "test_our_own_commands_know_their_address_and_log_no_token_that_was_given"
    left_out = (f"tests/capture/test_passthrough.py::{unroutable}", f"tests/web/test_link.py::{needs_cli}")
    options = ("-q", "-p", "no:cacheprovider", "-W", "default", *(f"--deselect={test}" for test in left_out))
    options += ("--ignore-glob=tests/dialects/*_sdks.py",)  # the SDKs need newer dependencies
    run(python, "-m", "pytest", *options, *CORE_TESTS, cwd=ROOT)
