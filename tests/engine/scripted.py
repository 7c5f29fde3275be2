"""A real GGUF whose weights are set by hand, so that llama.cpp says exactly what a test needs, and loads at once.

Each token is a one-hot vector and the output matrix names its successor. Any prompt is followed by the script
`hello`; `say(name)` gives the `logit_bias` that starts another.
"""

import itertools
import json

import gguf
import numpy as np

from tests.support.models import write_gguf

CONTROL = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
END = 2
SCRIPTS = {
    "hello": ["Hello", " there", ", dear", " world"],
    "emoji": ["<0xF0>", "<0x9F>", "<0x98>", "<0x80>"],
    "separators": ["one\u2028", "two\u0085"],
    "marker": ["before", "<|fim_middle|>", "after"],
    "thought": ["<think>", "\nLet me", " ponder.\n", "</think>", "\n\nIt is", " four."],
    "calls": [
        "<tool_call>",
        '\n{"name": "weather", "arguments": {"city": ',
        '"Paris"}}\n',
        "</tool_call>\n<tool_call>\n",
        '{"name": "weather", "arguments": {"city": "Ro',
        'me"}}\n',
        "</tool_call>",
    ],
    "forever": [" and on"],
}
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
TOKENS = list(dict.fromkeys([*CONTROL, *BYTES, "▁", *(piece for script in SCRIPTS.values() for piece in script)]))
WIDTH = 320

TEMPLATE = """
{%- if tools %}{{ '<|im_start|>system\\nTools:' }}
    {%- for tool in tools %}{{ '\\n' + tool | tojson }}{% endfor %}{{ '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.content == 'forbidden' %}{{ raise_exception('That word is not allowed') }}{% endif %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {%- if not loop.first %}{{ '\\n' }}{% endif %}
        {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson }}{{ '}\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}
    {%- if enable_thinking is defined and not enable_thinking %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}
{%- endif %}
""".strip()


def say(script):
    return {str(TOKENS.index(SCRIPTS[script][0])): 12}


def write_scripted(
    path, *, context=2**17, template=TEMPLATE, shard_tensors=0, architecture="llama", scripts=("hello",), replies=()
):
    """With no bias, the model says `scripts`, one after the other.

    `replies` are pairs of a character and the pieces that follow a prompt which ends in it.
    """
    tokens = list(dict.fromkeys([*TOKENS, *(piece for _, pieces in replies for piece in pieces)]))
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=shard_tensors)
    writer.add_context_length(context)
    writer.add_block_count(1)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(32)
    writer.add_head_count(5)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-9)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([token.replace(" ", "▁") for token in tokens])
    writer.add_token_types([3 if token in CONTROL else 6 if token in BYTES else 1 for token in tokens])
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(END)
    writer.add_add_space_prefix(False)
    if template:
        writer.add_chat_template(template)

    # logits[successor, token]. Within a script the successor is far ahead of anything that `say` can add.
    logits = np.zeros((len(tokens), WIDTH), np.float32)
    starts = {name: TOKENS.index(script[0]) for name, script in SCRIPTS.items()}
    logits[list(starts.values())] = 24
    logits[starts[scripts[0]]] = 30
    sequels = {"forever": "forever"} | dict(itertools.pairwise(scripts))
    for name, script in SCRIPTS.items():
        ids = [TOKENS.index(piece) for piece in script]
        for token, successor in zip(ids, [*ids[1:], starts.get(sequels.get(name), END)], strict=True):
            logits[successor, token] = 60
    for cue, pieces in replies:
        for token, successor in itertools.pairwise([BYTES[ord(cue)], *pieces, CONTROL[END]]):
            logits[tokens.index(successor), tokens.index(token)] = 70
    writer.add_tensor("token_embd.weight", np.eye(len(tokens), WIDTH, dtype=np.float32))
    writer.add_tensor("output.weight", logits / np.float32(WIDTH**0.5))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    shapes = {"attn_q": (WIDTH, WIDTH), "attn_k": (64, WIDTH), "attn_v": (64, WIDTH), "attn_output": (WIDTH, WIDTH)}
    for name, shape in (shapes | {"ffn_gate": (32, WIDTH), "ffn_up": (32, WIDTH), "ffn_down": (WIDTH, 32)}).items():
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros(shape, np.float16))
    write_gguf(writer)
    return path


def write_agent(path, tool, arguments, answer="It is sunny."):
    """A model that calls `tool`, and gives `answer` once the conversation has a result. Its template tells it which."""
    cue = "{% if add_generation_prompt and messages | selectattr('role', 'eq', 'tool') | list %}~{% endif %}"
    call = ["<tool_call>", f'\n{{"name": "{tool}", "arguments": {json.dumps(arguments)}}}\n', "</tool_call>"]
    return write_scripted(path, template=TEMPLATE + cue, replies=[("\n", call), ("~", [answer])])


def write_projector(path):
    """A vision projector of the Gemma 3 kind with random weights, which turns any image into four tokens."""
    writer, width, random = gguf.GGUFWriter(path, "clip"), 32, np.random.default_rng(0)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("gemma3")
    writer.add_vision_image_size(64)
    writer.add_vision_patch_size(8)
    writer.add_vision_embedding_length(width)
    writer.add_vision_feed_forward_length(width)
    writer.add_vision_projection_dim(WIDTH)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(1)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    shapes = {
        "v.patch_embd": (width, 3, 8, 8),
        "v.position_embd": (64, width),
        "mm.input_projection": (width, WIDTH),
        **dict.fromkeys(("mm.soft_emb_norm", "v.blk.0.ln1", "v.blk.0.ln2"), (width,)),
        **{
            f"v.blk.0.{part}": (width, width)
            for part in ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down")
        },
    }
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.normal(size=shape).astype(np.float32))
    write_gguf(writer)
    return path
