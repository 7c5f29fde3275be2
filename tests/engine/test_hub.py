"""Downloads, against a local stand-in for the hub and through the real huggingface_hub client."""

import hashlib
import os
import subprocess
import sys

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from gguf_engine._models import hub
from gguf_engine._models.find import find_models
from tests.engine.harness import connect, text_of
from tests.engine.scripted import write_scripted
from tests.support.servers import free_port, serve, spawn

COMMIT = "c0ffee" * 6 + "abcd"
HEADS = [f"{kind}-m-Q4_K_M" for kind in ("mtp", "eagle3", "dflash", "dspark")]
QUANTS = ("Q4_K_M", "IQ2_XXS", "UD-IQ2_XXS", "IQ3_XXS", "MXFP4_MOE", "NVFP4", "ZQ7_NEW")


@pytest.fixture(scope="module")
def mock_hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    write_scripted(folder / "Q8_0" / "tiny-Q8_0.gguf", shard_tensors=5, scripts=("emoji",))
    split = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.gguf")}
    quants = {f"tiny-{quant}.gguf": quant.encode() for quant in ("Q4_K", "Q4_K_M", "IQ4_XS", "UD-Q5_K_XL", "BF16")}
    repositories = {
        "tiny-GGUF": split | quants,
        "seeing": {"m.q4_0.gguf": b"m", "mmproj-BF16.gguf": b"bf16", "mmproj-F16.gguf": b"f16"},
        "drafts": {f"{name}.gguf": name.encode() for name in (*HEADS, *(f"Model-MTP-{quant}" for quant in QUANTS))},
        "plain": {"model.safetensors": b"x"},
    }

    async def info(request):
        if (files := repositories.get(request.path_params["repo"])) is None:
            return Response(status_code=404, headers={"X-Error-Code": "RepoNotFound"})
        return JSONResponse({"id": "me/any", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})

    async def resolve(request):
        data = repositories[request.path_params["repo"]][request.path_params["file"]]
        return Response(data, headers={"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": COMMIT})

    routes = [
        Route("/api/models/me/{repo}", info),
        Route("/me/{repo}/resolve/{revision}/{file:path}", resolve),
    ]
    with serve(Starlette(routes=routes)) as url:
        yield url


@pytest.fixture
def environment(mock_hub, tmp_path):
    return {
        "HF_ENDPOINT": mock_hub,
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "TQDM_POSITION": "-1",
    }


def download(environment, *references):
    """In a process, since the client reads its endpoint when it is imported. A line for each reference."""
    script = """
import sys
from gguf_engine import ModelError
from gguf_engine._models import hub
for reference in sys.argv[1:]:
    try:
        print(*(path and path.read_text() for path in hub.download(*hub.parse_reference(reference))))
    except ModelError as error:
        print(error)
"""
    command = [sys.executable, "-c", script, *references]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True).stdout.splitlines()


def test_a_split_quant_is_downloaded_with_a_progress_bar_and_served(environment):
    command = [sys.executable, "-m", "gguf_engine", "serve", "me/tiny-GGUF:q8_0", "--port", "{port}"]
    with spawn(*command, "--context-size", 64, env=environment) as running, connect(running.url) as served:
        assert text_of(served.complete()) == "😀"
        assert served.model()["id"] == "me/tiny-GGUF:q8_0"
        assert "00003-of-00003.gguf: 100%" in running.output


def test_a_quant_is_chosen_by_its_whole_name_and_mistakes_are_explained(environment):
    cases = {
        "me/tiny-GGUF": "Q4_K_M None",
        "me/tiny-GGUF:Q4_K": "Q4_K None",
        "me/tiny-GGUF:Q5_K_XL": "UD-Q5_K_XL None",
        "huggingface://me/tiny-GGUF/tiny-IQ4_XS.gguf": "IQ4_XS None",
        "me/seeing": "m f16",
        "me/tiny-GGUF:F16": "me/tiny-GGUF has no F16: name one of Q8_0, BF16, IQ4_XS, Q4_K, Q4_K_M, "
        "UD-Q5_K_XL after a colon.",
        "me/plain": "me/plain has no GGUF model: look for a repository whose name ends in -GGUF.",
        "me/absent": "me/absent is not a file or folder here, and Hugging Face has no such repository "
        "(a private one needs HF_TOKEN).",
    }
    assert download(environment, *cases) == list(cases.values())

    offline = environment | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    cached, never = download(offline, "me/tiny-GGUF:Q4_K", "me/plain")
    assert cached == "Q4_K None"
    assert "Hugging Face cannot be asked" in never


def test_any_quant_can_be_asked_for_and_a_draft_head_is_never_the_model(environment):
    cases = {f"me/drafts:{quant.lower()}": quant for quant in QUANTS} | {
        "me/drafts": "Q4_K_M",
        "me/drafts:MXFP4": "MXFP4_MOE",
    }
    assert download(environment, *cases) == [f"Model-MTP-{quant} None" for quant in cases.values()]


def test_a_draft_head_in_a_folder_is_not_served(model_file):
    write_scripted(model_file.with_name("mtp-tiny.gguf"))
    assert [spec.name for spec in find_models(model_file.parent, {}, None)] == ["tiny"]


@pytest.mark.parametrize("path", ["models/a.gguf", "./owner/repo", "/owner/repo", "a/b/c", "configs/a.yaml", "word"])
def test_a_path_is_never_taken_for_a_repository(path):
    assert hub.parse_reference(path) is None
