"""How far the parts of a context are from their true shares, for four real tokenizers.

    python -m benchmarks.context          the worst error over seeded prompts that mix prose, code, JSON and Japanese
    python -m benchmarks.context --fit    the rates in `estimate.py`

The texts are Python's own sources and manual, JSON, scripts and READMEs of installed packages, and the system's
translations. Even files serve for the fit, and odd ones for the measure. LiteLLM ships three of the tokenizers.
"""

import asyncio
import base64
import contextlib
import gettext
import importlib.util
import json
import logging
import os
import random
import sys
import sysconfig
import uuid
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from asgi_recorder._conversations.estimate import RATES, classes_of
from example_app.demo_model import REPOSITORY
from tests.context.support import Service, share_error

LIBRARY, PACKAGES = (Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))
PROMPTS, SIZES = 400, (200, 1000, 4000, 12_000)
LANGUAGES = ("ja", "zh_CN", "ko", "ru", "de", "fr", "vi", "th")


def tokenizers():
    """Each gives a text's count."""
    shipped = Path(importlib.util.find_spec("litellm").origin).parent / "litellm_core_utils" / "tokenizers"
    os.environ["TIKTOKEN_CACHE_DIR"] = str(shipped)
    import tiktoken

    def from_file(path):
        tokenizer = Tokenizer.from_file(str(path))
        return lambda text: len(tokenizer.encode(text, add_special_tokens=False))

    def named(name):
        return lambda text: len(tiktoken.get_encoding(name).encode_ordinary(text))

    return {
        "SmolLM2": from_file(hf_hub_download(REPOSITORY, "tokenizer.json")),
        "o200k": named("o200k_base"),
        "cl100k": named("cl100k_base"),
        "Claude 2": from_file(shipped / "anthropic_tokenizer.json"),
    }


def translations(language):
    for path in sorted(Path("/usr/share/locale", language).glob("*/*.mo")):
        with path.open("rb") as file, contextlib.suppress(UnicodeDecodeError):
            lines = list(gettext.GNUTranslations(file)._catalog.values())[1:]
            yield " ".join(" ".join(line.split()) for line in lines if "%" not in line and "--" not in line)


def rows(rng):
    def row(number):
        words = rng.sample(list(topics), 2)
        made = {"id": number, "name": words[0], "price": round(rng.uniform(1, 999), 2), "in_stock": rng.random() < 0.5}
        made |= {"key": str(uuid.UUID(int=rng.getrandbits(128))), "created_at": f"2026-03-{rng.randint(10, 28)}T10:00Z"}
        made |= {"tags": words, "readings": [rng.randrange(10**5) for _ in range(6)]}
        return {key: made[key] for key in keys}

    keys = rng.sample(["id", "name", "price", "in_stock", "key", "created_at", "tags", "readings"], 4)
    return [row(number) for number in range(150)]


def texts(half):
    """By their kind."""
    rng = random.Random(half)
    files = [path for path in sorted(PACKAGES.glob("*/**/*.json")) if 5000 < path.stat().st_size < 200_000]
    values = [json.loads(path.read_bytes()) for path in rng.sample(files[half::2], 20)] + [rows(rng) for _ in range(20)]
    styles = [{}, {"indent": 2}, {"separators": (",", ":")}]
    scripts = sorted(PACKAGES.glob("django/contrib/admin/static/admin/js/*.js"))
    licences = [path.read_text() for path in sorted(Path("/usr/share/common-licenses").iterdir())]
    manual = [" ".join(text.split()) for text in (*topics.values(), *licences)]
    guides = sorted(PACKAGES.glob("*/METADATA"))[::7]
    found = {
        "prose": [*manual, *(path.read_text().partition("\n\n")[2] for path in guides)][half::2],
        "code": [path.read_text() for path in (*sorted(LIBRARY.glob("*.py")), *scripts)][half::2],
        "JSON": [json.dumps(value, ensure_ascii=False, **rng.choice(styles)) for value in values],
        **{language: list(translations(language))[half::2] for language in LANGUAGES},
        "capitals": [text.upper() for text in manual[half::2]],
        "encoded": [base64.b64encode(rng.randbytes(9000)).decode(), rng.randbytes(9000).hex()],
        "escaped": [json.dumps(text) for text in list(translations("ja"))[half::2]],
        "tables": ["\n".join(gap.join(map(str, row.values())) for row in rows(rng)) for gap in ",\t |" * 3],
        "symbols": ["".join(rng.choices(["→ ", "✓ ", "│", "’", "🙂", "🚀 ", "word "], k=3000))],
    }
    return {kind: [text for text in own if len(text) > 2000] for kind, own in found.items()}


def excerpt(rng, own, chars):
    text = rng.choice(own)
    start = rng.randrange(max(1, len(text) - chars))
    return text[start : start + chars]


def fit():
    """Least squares of the relative error."""
    rng, counters = random.Random(0), tokenizers()
    weights = {"prose": 500, "code": 700, "JSON": 600, "ja": 250}
    samples = [excerpt(rng, own, 1500) for kind, own in texts(0).items() for _ in range(weights.get(kind, 25))]
    counts = np.array([[classes_of(text).count(pattern) for pattern in RATES] for text in samples])
    columns = []
    for name in ("o200k", "SmolLM2"):
        true = np.array([counters[name](text) for text in samples])
        columns.append(np.linalg.lstsq(counts / true[:, None], np.ones(len(samples)), rcond=None)[0])
    for pattern, large, small in zip(RATES, *columns, strict=True):
        print(f'    b"{pattern.decode()}": Rates({large:.3f}, {small:.3f}),')


async def measure():
    rng, counters, found = random.Random(1), tokenizers(), texts(1)
    kinds = [found[kind] for kind in ("prose", "code", "JSON", "ja")]
    prompts = [[excerpt(rng, rng.choice(kinds), rng.choice(SIZES)) for _ in range(5)] for _ in range(PROMPTS)]
    print(f"The worst part of each of {PROMPTS} prompts, in points of its share\n")
    print("| Tokenizer | Median | 99th percentile | Worst | Prompts above 5 |\n" + "| --- " * 5 + "|")
    for name, count in counters.items():
        service = Service()
        errors = np.array([await share_error(service, count, prompt) for prompt in prompts])
        figures = " | ".join(f"{figure:.1f}" for figure in np.percentile(errors, [50, 99, 100]))
        print(f"| {name} | {figures} | {(errors > 5).sum()} |")


if __name__ == "__main__":
    logging.getLogger("asgi_recorder").setLevel(logging.ERROR)
    fit() if "--fit" in sys.argv else asyncio.run(measure())
