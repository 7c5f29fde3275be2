"""Prompt templates: sandboxed Jinja, in which LocalAI's plain Go placeholders work too."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

VARIABLES = ("input", "system_prompt", "reasoning_effort", "metadata", "bos_token", "eos_token")

_GO_NAMES = {"Input": "input", "SystemPrompt": "system_prompt", "ReasoningEffort": "reasoning_effort"}
_GO_PLACEHOLDER = re.compile(rf"\{{\{{(-?)\s*\.(?:({'|'.join(_GO_NAMES)})|Metadata\.(\w+))\s*(-?)\}}\}}")
_GO_ACTION = re.compile(
    r"\{\{-?\s*(?:[.$]|/\*|(?:if|else|end|range|with|define|template|block)\b(?!\()|\w+\s+[.$]).*?\}\}", re.DOTALL
)
_TRAINING_MARKER = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


# Block trimming, the two functions and the filter are what Hugging Face's chat templates are written for.
_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True, extensions=["jinja2.ext.loopcontrols"]
)
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
_ENVIRONMENT.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)


class Template:
    """Raises `ValueError`, in words for the template's author, when it is made and when it is rendered."""

    def __init__(self, text: str) -> None:
        self.source = _GO_PLACEHOLDER.sub(_as_jinja, text)
        plain = _TRAINING_MARKER.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", self.source)
        try:
            tree = _ENVIRONMENT.parse(plain)
            self.variables = jinja2.meta.find_undeclared_variables(tree)
            self._compiled = _ENVIRONMENT.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            self._refuse_go()
            raise ValueError(f"is not valid Jinja, on its line {error.lineno}: {error.message}") from None
        # A template over `messages` may take any name from the request's `chat_template_kwargs`.
        if "messages" not in self.variables and (unknown := sorted(self.variables - set(VARIABLES))):
            self._refuse_go()
            raise ValueError(f"uses `{unknown[0]}`, but a template sees only {', '.join(VARIABLES)} and messages")

    def render(self, variables: dict[str, Any]) -> str:
        try:
            return self._compiled.render(variables)
        except Exception as error:
            raise ValueError(str(error)) from None

    def _refuse_go(self) -> None:
        if action := _GO_ACTION.search(self.source):
            raise ValueError(
                f"uses the Go template syntax `{action[0]}`. Of Go, only {{{{.Input}}}}, {{{{.SystemPrompt}}}}, "
                "{{.ReasoningEffort}} and {{.Metadata.key}} work: write the rest in Jinja"
            ) from None


def _as_jinja(placeholder: re.Match[str]) -> str:
    before, name, key, after = placeholder.groups()
    expression = _GO_NAMES[name] if name else f"metadata.get('{key}', '')"
    return f"{{{{{before} {expression} {after}}}}}"
