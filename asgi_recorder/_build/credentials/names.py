"""Which members of a body hold a credential, by their names.

The rule is narrower than that for headers, since bodies speak of tokens and keys in other senses: `eos_token`,
`page_token`, `prompt_cache_key`.
"""

import functools
import re
from enum import Enum, auto

from asgi_recorder._build.credentials import find

MAX_NAME_CHARS = 128

_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]+")
_CREDENTIAL = re.compile(
    r"""(?:
        (?:secret|password|passphrase|credential|apikey|secretkey|accesskey|privatekey)s?
        |authorization|_pwd|(?:^|_)(?:passwd|jwt|bearer|cookies?)|connection_string|access_key_id|client_assertion
        |(?:^|_)(?:api|secret|access|private|subscription|account|license|master|signing|encryption|auth|admin)_keys?
        |(?:^|_)(?:api|access|refresh|auth|authorization|bearer|oauth|secret|security|session|id|ad|hf|sas)_?token
    )(?:_(?:json|value|b64|base64|\d+))?$""",
    re.VERBOSE,
)
_MAY_BE_CREDENTIAL = re.compile(
    r"""(?:^|_)(?:token|auth|authentication
        |(?:openai|azure|anthropic|claude|gemini|google|aws|cohere|mistral|groq|openrouter|litellm|portkey|helicone
            |app|application|client|consumer|service|shared|virtual|provider|gateway|proxy|functions)_key
    )$""",
    re.VERBOSE,
)
_OTHER_TOKEN = re.compile(
    r"""(?:^|_)(?:page|paging|pagination|next|prev|previous|continuation|cursor|sync|delta|resume|idempotency|request
        |cancel|cancellation|progress|[be]os|eo[dgt]|pad|unk|sep|cls|mask|stop|start|end|special|decoded|first|last
        |max|min|per|image|audio|video|think|thinking|prefix|suffix|middle)_token$""",
    re.VERBOSE,
)
_ADDRESS = re.compile(r"(?:^|_)(?:url|uri|base|endpoint|host|proxy|dsn)$")
_TEXT = re.compile(r"(?:^|_)(?:messages|contents|schema|logprobs|logprobs_result|probabilities|input_examples)$")
_ONE_WORD = re.compile(rf"(?:(?:Bearer|Basic|Token) )?[\w.~+/=:|-]{{{find.SHORTEST},}}", re.ASCII)


class Kind(Enum):
    CREDENTIAL = auto()
    DOUBTFUL = auto()
    """A credential if its value could be one."""
    HEADERS = auto()
    ADDRESS = auto()
    TEXT = auto()
    """Messages, generated tokens or a schema, in which any name is the user's own."""
    OTHER = auto()


def kind_of(name: str) -> Kind:
    return _kind_of(name[-MAX_NAME_CHARS:])


def is_credential(kind: Kind, value: str) -> bool:
    if kind is Kind.CREDENTIAL or find.has_key_shape(value):
        return True
    return kind is Kind.DOUBTFUL and bool(_ONE_WORD.fullmatch(value))


def is_other_token(name: str) -> bool:
    return bool(_OTHER_TOKEN.search(_words(name)))


def _words(name: str) -> str:
    return _WORD_BREAK.sub("_", name).lower().strip("_")


@functools.lru_cache(2048)
def _kind_of(name: str) -> Kind:
    words = _words(name)
    if _CREDENTIAL.search(words):
        return Kind.CREDENTIAL
    if _MAY_BE_CREDENTIAL.search(words) and not _OTHER_TOKEN.search(words):
        return Kind.DOUBTFUL
    if words.endswith("headers"):
        return Kind.HEADERS
    return Kind.ADDRESS if _ADDRESS.search(words) else Kind.TEXT if _TEXT.search(words) else Kind.OTHER
