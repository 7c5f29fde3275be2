"""Who served an exchange, so far as its address or its reply tells."""

import re
from collections.abc import Mapping
from typing import Any

from asgi_recorder._apis.paths import model_span

_BY_HOST = {
    # The end of a host's name, and the provider's name in OpenTelemetry's conventions.
    "api.openai.com": "openai",
    "chatgpt.com": "openai",
    "api.anthropic.com": "anthropic",
    "openai.azure.com": "azure.ai.openai",
    "cognitiveservices.azure.com": "azure.ai.openai",
    "ai.azure.com": "azure.ai.inference",
    "generativelanguage.googleapis.com": "gcp.gemini",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
    "api.cohere.com": "cohere",
    "api.cohere.ai": "cohere",
    "api.deepseek.com": "deepseek",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral_ai",
    "api.perplexity.ai": "perplexity",
    "api.writer.com": "writer",
    "api.x.ai": "x_ai",
    "openrouter.ai": "openrouter",
}
MODEL_HOSTS = (
    *("api.openai.com", "*.api.openai.com", "chatgpt.com", "api.anthropic.com"),
    *("*.openai.azure.com", "*.cognitiveservices.azure.com", "*.ai.azure.com"),
    *("generativelanguage.googleapis.com", "cloudcode-pa.googleapis.com", "aiplatform.googleapis.com"),
    *("*-aiplatform.googleapis.com", "aiplatform.*.rep.googleapis.com"),
    *("bedrock-runtime.*.amazonaws.com", "bedrock-runtime-fips.*.amazonaws.com", "bedrock-mantle.*.api.aws"),
    *("api.cohere.com", "api.cohere.ai", "api.deepseek.com", "api.groq.com", "api.perplexity.ai", "api.x.ai"),
    *("api.mistral.ai", "codestral.mistral.ai", "api.cerebras.ai", "api.deepinfra.com", "api.fireworks.ai"),
    *("api.together.ai", "api.together.xyz", "api.sambanova.ai", "api.moonshot.ai", "api.z.ai", "api.minimax.io"),
    *("dashscope.aliyuncs.com", "dashscope-intl.aliyuncs.com", "integrate.api.nvidia.com", "api.voyageai.com"),
    *("openrouter.ai", "router.huggingface.co", "ai-gateway.vercel.sh", "gateway.ai.cloudflare.com", "ollama.com"),
    *("opencode.ai", "*.githubcopilot.com", "models.github.ai", "api.writer.com"),
)
"""Globs for the hosts that serve models to the public."""
BASE_URL_VARIABLE = re.compile(
    r"\w*(OPENAI|ANTHROPIC|CLAUDE|GEMINI|VERTEX|BEDROCK|OLLAMA|LLM|COHERE|DEEPSEEK|GROQ|MISTRAL|OPENROUTER|TOGETHER|"
    r"FIREWORKS|CEREBRAS|PERPLEXITY|XAI|AZURE_AI|CODE_ASSIST)\w*_(URL|BASE|ENDPOINT|HOST)"
    r"|AZURE_API_BASE|CO_API_URL|WRITER_BASE_URL|AWS_ENDPOINT_URL_BEDROCK_RUNTIME"
)
"""The names of the variables from which clients take a model server's URL."""
_BY_PATH = {
    "/publishers/": "gcp.vertex_ai",
    "/v1internal:": "gcp.gen_ai",
    "/openai/deployments/": "azure.ai.openai",
}
_OLLAMA_PORT = ":11434"
_OLLAMA_PATHS = ("/api/chat", "/api/generate", "/api/embed", "/api/embeddings")
_LOCAL_SERVERS = (b"llama.cpp", b"gguf-engine")
_LOCAL_FINGERPRINT = re.compile(r"fp_ollama|b\d+-[0-9a-f]+")

PRICE_LISTS = {
    "aws.bedrock": "aws",
    "azure.ai.openai": "azure",
    "azure.ai.inference": "azure",
    "gcp.gemini": "google",
    "gcp.gen_ai": "google",
    "gcp.vertex_ai": "google",
    "mistral_ai": "mistral",
    "x_ai": "x-ai",
}
"""A provider's id in `genai-prices`, where that differs."""
KEY_HEADERS = {
    **dict.fromkeys(("aws.bedrock", "gcp.vertex_ai", "gcp.gen_ai"), ("authorization", "Bearer ")),
    "gcp.gemini": ("x-goog-api-key", ""),
}
SERVER_HEADERS = (b"server", b"x-powered-by")


def provider_at(path: str, upstream: str | None) -> str:
    """Empty where the address does not tell."""
    upstream = upstream or ""
    host = upstream.rpartition(":")[0]
    if host.startswith("bedrock-"):
        return "aws.bedrock"
    if by_host := next((name for end, name in _BY_HOST.items() if host.endswith(end)), ""):
        return by_host
    if upstream.endswith(_OLLAMA_PORT) or path.endswith(_OLLAMA_PATHS):
        return "ollama"
    start, end = model_span(path)
    if end and path[end] == "/":
        return "aws.bedrock"
    return next((name for part, name in _BY_PATH.items() if part in path), "gcp.gemini" if start else "")


def is_local_engine(path: str, upstream: str | None, reply: dict[str, Any], headers: Mapping[bytes, bytes]) -> bool:
    """Ours, llama.cpp's or Ollama's. They answer to any model's name, which then says nothing of a price."""
    fingerprint = reply.get("system_fingerprint")
    return bool(
        provider_at(path, upstream) == "ollama"
        or type(reply.get("timings")) is dict
        or (type(fingerprint) is str and _LOCAL_FINGERPRINT.fullmatch(fingerprint))
        or any(headers.get(name, b"").startswith(_LOCAL_SERVERS) for name in SERVER_HEADERS)
    )


_MADE_UP = "made-up-for-playback"
MADE_UP_KEYS: tuple[tuple[str, dict[str, str]], ...] = (
    ("", {"OPENAI_API_KEY": _MADE_UP}),
    ("", {"ANTHROPIC_API_KEY": _MADE_UP, "ANTHROPIC_AUTH_TOKEN": ""}),
    ("/responses", {"CODEX_API_KEY": _MADE_UP}),
    ("", {"GEMINI_API_KEY": _MADE_UP, "GOOGLE_API_KEY": ""}),
    ("/v2/", {"CO_API_KEY": _MADE_UP}),
    ("/v1/chat ", {"CO_API_KEY": _MADE_UP}),
    ("/v1/chat ", {"WRITER_API_KEY": _MADE_UP}),
    ("/openai/", {"AZURE_OPENAI_API_KEY": _MADE_UP, "AZURE_OPENAI_AD_TOKEN": ""}),
    ("/model/", {"AWS_ACCESS_KEY_ID": _MADE_UP, "AWS_SECRET_ACCESS_KEY": _MADE_UP, "AWS_PROFILE": ""}),
)
"""What SDKs want before they make a call, where a recorded path has this in it. A space stands for its end.

An empty one would do instead.
"""
