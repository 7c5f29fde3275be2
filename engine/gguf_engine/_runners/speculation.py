"""Decides whether a runner speculates, and how.

With `ngram-simple`, llama.cpp looks for a reply's last tokens earlier in the same request, and checks what followed
them there in one batch. It keeps nothing between requests or slots, so no client's text can affect another's speed.
A reply that repeats nothing gets no draft and pays nothing. A request cannot turn speculation off, so
`_pipeline/drafted.py` makes up for the log probabilities that llama.cpp leaves out.
"""

import re
from typing import Any

from gguf_engine._errors import ModelError
from gguf_engine._models.header import Header
from gguf_engine._models.spec import ModelSpec

SIMPLE = {"speculative.ngram_simple.size_n": 15, "speculative.ngram_simple.size_m": 15}
"""The tokens that must match, and those that are drafted. A shorter match drafts too often in new text, and a longer
draft wastes more at each edit. llama.cpp drafts nothing if the second is less than the first."""
POOLED = {"speculative.ngram_mod.n_match": 16, "speculative.ngram_mod.n_min": 4, "speculative.ngram_mod.n_max": 32}
"""For a config that sets up `ngram-mod`, which drafts from the text of all clients."""
FLAGS = {name: "--" + re.sub("[._]", "-", name.replace("speculative", "spec")) for name in SIMPLE | POOLED}

_OWN = re.compile(r"speculative\.|--spec[-_]|-(md|hfd|hfrd)$|--[\w-]*draft")
_RECURRENT = re.compile(r"[\w-]+\.(ssm|wkv|kda|shortconv)\.")


def settings(spec: ModelSpec, header: Header, slots: int, batch: int) -> dict[str, Any]:
    """llama.cpp aborts unless one batch holds a token and a whole draft for every slot."""
    config = spec.config
    own = [name for name in (*config.llama_cpp, *config.llama_server_args) if _OWN.match(name)]
    pooled = any(re.search("ngram[-_]mod", name) for name in own)
    kind, sizes = ("ngram-mod", POOLED) if pooled else ("ngram-simple", SIMPLE)
    given = {name: int(text) for name, text in config.llama_cpp.items() if isinstance(text, str) and text.isdecimal()}
    needed = slots * (1 + (sizes | given)[f"speculative.{'ngram_mod.n_max' if pooled else 'ngram_simple.size_m'}"])
    if config.speculate == "auto":
        own_batch = any(re.match(r"-b$|--batch[-_]size", word) for word in config.llama_server_args)
        wanted = not (own or own_batch) and needed <= given.get("n_batch", batch) and _suits(spec, header)
    else:
        wanted = config.speculate
    if not wanted or config.embeddings:
        return {}
    if given.get("n_batch", needed) < needed:
        raise ModelError(f"{spec.name}: with `speculate` and {slots} slots, n_batch must be at least {needed}.")
    return {**sizes, "speculative.types": [kind], "n_batch": max(needed, batch)}


def _suits(spec: ModelSpec, header: Header) -> bool:
    """A recurrent state is copied before each draft, and a draft that is partly wrong is computed twice. With images,
    the missing log probabilities cannot be made up for."""
    return not spec.projector and not any(map(_RECURRENT.match, header.metadata))
