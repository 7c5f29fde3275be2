"""A ctransformers model behind the part of llama-server's protocol that the engine uses for plain text.

    python ctransformers_child.py SETTINGS.json

ctransformers crashes when two threads enter a model, so one thread owns it and the handlers hand their work to that.
This file is a script that imports nothing of ours.
"""

import codecs
import contextlib
import ctypes
import hmac
import json
import os
import random
import re
import select
import socket
import socketserver
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

PROMPT_BATCH = 32

_GPU_SYMBOLS = {"CUDA": b"cublasCreate", "Metal": b"ggml_metal_init"}


class Model:
    def __init__(self, llm: Any, settings: dict[str, Any]) -> None:
        self.llm = llm
        self.settings = settings
        self.work: list[dict[str, Any]] = []
        """What `/slots` says of the generation under way, by which the engine sees that it moves."""
        self._control: dict[str, int] = settings["control_tokens"]
        self._control_text = {number: text for text, number in self._control.items()}
        longest_first = sorted(self._control, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def tokenize(self, body: dict[str, Any]) -> dict[str, Any]:
        add_bos = self.settings["add_bos"] if self.settings["add_bos"] is not None else self.llm.model_type == "llama"
        tokens = [self.llm.bos_token_id] if add_bos and body.get("add_special") else []
        parts = self._splitter.split(body["content"]) if body.get("parse_special", True) else [body["content"]]
        for position, part in enumerate(parts):
            if position % 2:
                tokens.append(self._control[part])
            elif data := part.replace("\0", "\ufffd").encode():
                # `llm.tokenize` sizes this buffer by characters, and overruns it on text that is not ASCII.
                buffer = (ctypes.c_int * (3 * len(data) + 8))()
                tokens += buffer[: self.llm.ctransformers_llm_tokenize(data, False, buffer)]
        if body.get("with_pieces"):
            return {"tokens": [{"id": token, "piece": _text_or_bytes(self._piece(token))} for token in tokens]}
        return {"tokens": tokens}

    def detokenize(self, body: dict[str, Any]) -> dict[str, Any]:
        return {"content": b"".join(map(self._piece, body["tokens"])).decode("utf-8", "replace")}

    def complete(self, body: dict[str, Any], abandoned: Callable[[], bool]) -> Iterator[dict[str, Any]]:
        llm, prompt, started = self.llm, body["prompt"], time.perf_counter()
        fresh = llm.prepare_inputs_for_generation(prompt, reset=True)
        timings = {"cache_n": len(prompt) - len(fresh), "prompt_n": len(fresh), "predicted_n": 0, "predicted_ms": 0.0}
        for start in range(0, len(fresh), PROMPT_BATCH):
            yield {"prompt_progress": {"cache": timings["cache_n"]}}
            if abandoned():
                return
            llm.eval(fresh[start : start + PROMPT_BATCH], batch_size=PROMPT_BATCH)
        prompted = time.perf_counter()
        timings["prompt_ms"] = (prompted - started) * 1000
        # ctransformers seeds its generator anew for every token, so one seed would draw the same number each time.
        seeds = random.Random(body.get("seed"))
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while not abandoned():
            token = self._sample(body, seeds.getrandbits(31))
            timings["predicted_n"] += 1
            timings["predicted_ms"] = (time.perf_counter() - prompted) * 1000
            if llm.is_eos_token(token):
                yield {"stop": True, "stop_type": "eos", "timings": timings}
                return
            control = self._control_text.get(token)
            shown = control is None or control in body.get("preserved_tokens", ())
            yield {"content": decoder.decode(self._piece(token) if shown else b""), "timings": timings}
            if timings["predicted_n"] >= body["n_predict"]:
                yield {"stop": True, "stop_type": "limit", "timings": timings}
                return
            llm.eval([token])

    def _sample(self, body: dict[str, Any], seed: int) -> int:
        logits = self.llm.logits
        for token, bias in body.get("logit_bias", ()):
            logits[token] += bias
        if body.get("ignore_eos"):
            logits[self.llm.eos_token_id] = -1e30
        temperature = body.get("temperature", 0.8)
        greedy = temperature == 0 or body.get("top_p") == 0
        return int(
            self.llm.sample(
                top_k=1 if greedy else min(body.get("top_k", 40) or len(logits), len(logits)),
                top_p=body.get("top_p") or 0.95,
                temperature=temperature or 1.0,
                # It penalises the whole context when told to look at no tokens.
                repetition_penalty=body.get("repeat_penalty", 1.0) if body.get("repeat_last_n") != 0 else 1.0,
                last_n_tokens=body.get("repeat_last_n", 64),
                seed=seed,
            )
        )

    def _piece(self, token: int) -> bytes:
        control = self._control_text.get(token)
        return control.encode() if control else bytes(self.llm.detokenize([token], decode=False))


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self, model: Model, key: str, facts: dict[str, Any]) -> None:
        settings = model.settings
        self.model, self.key = model, key
        self.owner = ThreadPoolExecutor(1)
        self.pages = {
            "/health": {"status": "ok"},
            "/v1/models": {"data": [{"meta": {"n_vocab": model.llm.vocab_size}}]},
            "/props": facts
            | {key: settings[key] for key in ("bos_token", "eos_token")}
            | {"total_slots": 1, "default_generation_settings": {"n_ctx": model.llm.context_length}},
        }
        if settings["socket"]:
            self.address_family = socket.AF_UNIX
        super().__init__(settings["socket"] or ("127.0.0.1", settings["port"]), Handler)


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        if self._admitted():
            self._answer(self.server.model.work if self.path == "/slots" else self.server.pages.get(self.path))

    def do_POST(self) -> None:
        if not self._admitted():
            return
        body, model = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.model
        if self.path == "/completion":
            self.server.owner.submit(self._stream, body).result()
        else:
            # These only read the vocabulary, so they need not wait for a generation to end.
            route = {"/tokenize": model.tokenize, "/detokenize": model.detokenize}.get(self.path)
            self._answer(route(body) if route else None)

    def _stream(self, body: dict[str, Any]) -> None:
        with contextlib.suppress(ConnectionError):
            self.send_response(200)
            self.end_headers()
            try:
                for event in self.server.model.complete(body, self._abandoned):
                    self.server.model.work = [{"is_processing": True, "last_step": time.monotonic()}]
                    self.wfile.write(b"data: %b\n\n" % json.dumps(event).encode())
            except RuntimeError as error:
                self.wfile.write(b"data: %b\n\n" % json.dumps({"error": {"code": 500, "message": str(error)}}).encode())
            finally:
                self.server.model.work = []

    def _abandoned(self) -> bool:
        """The request has been read, so all that can still arrive is the end of the connection."""
        return bool(select.select([self.connection], [], [], 0)[0])

    def _admitted(self) -> bool:
        if hmac.compare_digest(self.headers.get("Authorization", "").encode(), f"Bearer {self.server.key}".encode()):
            return True
        self._answer({"error": {"code": 401, "message": "Invalid API key"}}, 401)
        return False

    def _answer(self, reply: Any, status: int = 200) -> None:
        if reply is None:
            reply, status = {"error": {"code": 404, "message": f"ctransformers has no {self.path}"}}, 404
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


def load(settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    from ctransformers import LLM, Config
    from ctransformers.llm import load_library

    layers = settings["gpu_layers"]
    facts: dict[str, str | None] = {"gpu": None, "gpu_error": None}
    if layers:
        facts["gpu_error"] = settings["gpu_error"] or _gpu_problem(load_library, settings["gpu"])
        if facts["gpu_error"]:
            layers = 0
    config = Config(context_length=settings["context"], gpu_layers=layers, threads=settings["threads"])
    try:
        llm = LLM(settings["path"], settings["type"], config=config)
    except (RuntimeError, OSError):
        sys.exit("runner error: ctransformers refuses the file; if it is a recent one, use the llama.cpp backend")
    if layers:
        facts["gpu"] = settings["gpu"]
    return llm, facts


def _gpu_problem(load_library: Callable[..., Any], kind: str) -> str | None:
    try:
        library = Path(getattr(load_library(gpu=True), "_name", ""))
        # A build from source is loaded whether or not it was made for a GPU.
        if library.parent.name == "local" and _GPU_SYMBOLS[kind] not in library.read_bytes():
            return f"it was built without {kind}"
        if kind == "CUDA":
            # With the runtime but no device, ctransformers would end the process.
            driver, count = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), ctypes.c_int()
            if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
                return "no CUDA device"
    except OSError as error:
        return str(error).partition("\n")[0]
    return None


def main() -> None:
    settings = json.loads(Path(sys.argv[1]).read_bytes())
    llm, facts = load(settings)
    Server(Model(llm, settings), os.environ["LLAMA_API_KEY"], facts).serve_forever()


if __name__ == "__main__":
    main()
