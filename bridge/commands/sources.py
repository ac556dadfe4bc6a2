"""Gathers settings from flags, the environment and the file."""

import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin

import msgspec

from bridge.errors import UsageError
from bridge.settings import Settings, check, parse_size

PREFIX = "MCPBRIDGE_"
FIELDS = {setting.name: setting for setting in fields(Settings) if setting.metadata}
# The SDKs' names for two settings.
SHORTHANDS = {"stateless": ("sessions", "never"), "json_response": ("reply", "json")}


def load(flags: Mapping[str, Any]) -> Settings:
    return Settings(**{**_environment(), **_converted(flags, lambda name: "--" + name.replace("_", "-"))})


def _environment() -> dict[str, Any]:
    given: dict[str, Any] = {}
    for name in (*FIELDS, *SHORTHANDS):
        if text := os.environ.get(PREFIX + name.upper(), "").strip():
            given[name] = text
            if is_list(name) and text.startswith("[") and not text.startswith("[:"):
                try:
                    given[name] = msgspec.json.decode(text)
                except msgspec.DecodeError:
                    raise UsageError(f"{PREFIX}{name.upper()} must be one value or a JSON array") from None
    return _converted(given, lambda name: PREFIX + name.upper())


def is_list(name: str) -> bool:
    return name in FIELDS and get_origin(FIELDS[name].type) is tuple


def _converted(given: Mapping[str, Any], source: Callable[[str], str]) -> dict[str, Any]:
    """`source` names the place that a setting came from, for messages."""
    values: dict[str, Any] = {}
    for name, content in given.items():
        try:
            if name not in SHORTHANDS:
                values[name] = _convert(name, content)
            elif msgspec.convert(content, bool, strict=False):
                values.setdefault(*SHORTHANDS[name])
        except (ValueError, msgspec.ValidationError) as error:
            raise UsageError(f"{source(name)}: {error}") from None
        except UsageError as error:
            raise UsageError(source(name) + str(error).removeprefix(name)) from None
    return values


def _convert(name: str, content: Any) -> Any:
    setting = FIELDS[name]
    if isinstance(content, str):
        content = content.strip()
        if setting.metadata["size"]:
            content = parse_size(content)
        elif is_list(name):
            content = [content]
        elif (
            (choices := get_args(setting.type))
            and get_origin(setting.type) is Literal
            and content.lower() not in choices
        ):
            raise ValueError("expected one of " + ", ".join(choices))
        elif get_origin(setting.type) is Literal:
            content = content.lower()
    converted = msgspec.convert(content, setting.type, strict=False)
    check(name, converted)
    return converted
