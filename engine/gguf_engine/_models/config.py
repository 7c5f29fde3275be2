"""Reads a YAML model config. Every mistake is reported with its file, line and key."""

import codecs
import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gguf_engine._errors import ModelError
from gguf_engine._models.spec import Config, Parameters, Templates

MAX_CONFIG_BYTES = 2**20

_SECTIONS: dict[str, Sequence[str]] = {
    "": [*Config.model_fields],
    "parameters.": [*Parameters.model_fields],
    "template.": [*Templates.model_fields],
}
_PASTE_FAULTS = (
    (r"^[ -]*(\w+:)?\xa0", "replace the no-break space with a plain one"),
    (r"^```", "remove the Markdown fence"),
)


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to read, so that a stop word `no` or a name `3.10` stays as written."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                problem = "a value that starts with `{` needs quotes"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        text = str(super().construct_scalar(node))
        if isinstance(node, yaml.ScalarNode) and not node.style and re.fullmatch("[“‘„].*[”’“]", text):
            problem = "curly quotes do not quote, so use straight ones"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return text

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        # A key that overrides a merged one is no duplicate when this mapping is read again.
        node.value = list({str(key.value): (key, value) for key, value in node.value}.values())


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read_configs(path: Path) -> list[Config]:
    """The models of a file that holds one mapping, a list of them, or several documents."""
    text = read_text(path)
    try:
        return _parse(path, text)
    except ModelError:
        # What a paste from a web page leaves behind is hard to see, and the parser blames something else.
        for pattern, cause in _PASTE_FAULTS:
            if found := re.search(pattern, text, re.MULTILINE):
                raise ModelError(f"{path}, line {text.count(chr(10), 0, found.start()) + 1}: {cause}.") from None
        raise


def _parse(path: Path, text: str) -> list[Config]:
    configs = []
    try:
        loader = _TextLoader(text)
        while loader.check_node() and (document := loader.get_node()):
            for node in document.value if isinstance(document, yaml.SequenceNode) else [document]:
                if (data := loader.construct_document(node)) is not None:
                    configs.append(_validate(path, node, data))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        raise ModelError(f"{path}, line {line}: not valid YAML: {problem}.") from None
    except yaml.YAMLError as error:
        raise ModelError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise ModelError(f"{path} is nested too deeply to be a model config.") from None
    if not configs:
        raise ModelError(f"{path} names no model: it needs at least `parameters:` with `model:` under it.")
    return configs


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise ModelError(f"{path} is over 1 MiB, the limit for a config or a template.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ModelError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
    return re.sub("\r\n?", "\n", text)


def explain(error: ErrorDetails) -> str:
    """One of pydantic's findings as a clause that starts with the key."""
    # Past its key, the place of a fault in a free-form setting is the name of a union's member.
    place = error["loc"][:2] if error["loc"][:1] == ("llama_cpp",) else error["loc"]
    key = ".".join(part for part in place if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        known = [section + name for section, names in _SECTIONS.items() for name in names]
        close = [name for name in known if name.rpartition(".")[2] == place[-1]]
        close = close or difflib.get_close_matches(key.lower(), known, 1, 0.8)
        return f"`{key}` is not a supported key" + (f" (did you mean `{close[0]}`?)" if close else "")
    if error["type"] == "value_error":
        return f"`{key}` {error['ctx']['error']}"
    if error["type"] == "model_type":
        return f"`{key}` must hold keys, indented under it" if key else "a model must be a mapping of keys to values"
    given = f", not {error['input']!r}" if isinstance(error["input"], str | int | float) else ""
    return (
        f"`{key}` "
        + re.sub(r"^\w+ should|, unable to .*", lambda m: "" if "," in m[0] else "must", error["msg"])
        + given
    )


def _validate(path: Path, node: yaml.Node, data: Any) -> Config:
    if isinstance(data, dict) and isinstance(templates := data.get("template"), dict):
        data["template"] = {key: _template_text(path.parent, value) for key, value in templates.items()}
    try:
        return Config.model_validate(data)
    except ValidationError as invalid:
        faults = [f"line {_line(node, error['loc'])}: {explain(error)}" for error in invalid.errors()]
        raise ModelError(f"{path}, {'; '.join(list(dict.fromkeys(faults))[:8])}.") from None


def _template_text(folder: Path, value: Any) -> Any:
    """A template's text. As in LocalAI, a bare name stands for a file beside the config."""
    if not isinstance(value, str) or not re.fullmatch(r"[\w./-]{1,200}", value):
        return value
    for name in (f"{value}.tmpl", f"{value}.jinja", value):
        if (folder / name).is_file():
            return read_text(folder / name)
    raise ModelError(f"The template `{value}` has no placeholder, and there is no file {folder / value}.tmpl.")


def _line(node: yaml.Node, place: Sequence[str | int]) -> int:
    line = node.start_mark.line
    for part in place:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        for key, value in pairs:
            if key.value == part:
                line, node = key.start_mark.line, value
    return int(line) + 1
