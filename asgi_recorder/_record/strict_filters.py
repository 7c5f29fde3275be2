"""Reads filters where one that is missing or misspelt would show or remove more than was meant."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any
from uuid import UUID

from asgi_recorder._record.filters import ANNOTATION, BadParameter, Filter, as_parameters, is_filter, not_a_filter

_VALUES = (str, int, float, UUID, datetime)


def strict_parameters(keywords: Mapping[Any, Any]) -> list[tuple[str, str]]:
    """As `as_parameters`, but a missing value raises `BadParameter`, since leaving its filter out would keep more."""
    parameters = []
    for name, value in keywords.items():
        if name == "annotation":
            if not (isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value)):
                raise BadParameter(name, "must be a dict of at least one name and its value")
            parameters += strict_parameters({ANNOTATION + key: item for key, item in value.items()})
            continue
        if not (isinstance(name, str) and is_filter(name)):
            raise not_a_filter(str(name))
        values = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
        for item in values or [""]:
            if item is None or item == "":
                raise BadParameter(name, f"is {'None' if item is None else 'empty'}. Give it a value")
            if not isinstance(item, _VALUES):
                raise BadParameter(name, f"must be text, a number or a list of those, not {type(item).__name__}")
        parameters += as_parameters({name: [str(item) if isinstance(item, UUID) else item for item in values]})
    return parameters


def filter_to_delete(parameters: list[tuple[str, str]]) -> Filter:
    """A misspelt or empty filter must not remove everything."""
    for name, value in parameters:
        if not value:
            raise BadParameter(name, "is empty. Give it a value")
        if name == "sort" or (name == "tz" and not {"since", "until"} & dict(parameters).keys()):
            raise BadParameter(name, "does not choose what to remove. Use filters such as id, until or annotation.KEY")
    return Filter.parse(parameters)


def parameters_to_delete(keywords: Mapping[str, Any], may_be_all: bool) -> list[tuple[str, str]]:
    """Of a `delete` in Python. A filter that is `None` is a mistake there."""
    filter_to_delete(parameters := strict_parameters(keywords))
    if not parameters and may_be_all is not True:
        raise ValueError("delete needs a filter, or all=True to remove every record")
    return parameters
