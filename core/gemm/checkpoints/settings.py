"""What a checkpoint's JSON files say of its quantisation."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from gemm.errors import InvalidInput, Unsupported
from gemm.formats import listed

T = TypeVar("T")

MAX_JSON_BYTES = 100_000_000

#: The files in which a quantiser may leave settings beside config.json, and the method that each implies.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
SETTINGS_FILES = ("config.json", *_SIDE_FILES)
#: Older releases' names for a setting.
_SYNONYMS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "checkpoint_format": "format"}
_KINDS = {int: "a whole number", bool: "true or false", str: "a string", list: "a list", dict: "an object"}
_REQUIRED: Any = object()


@dataclass(frozen=True, eq=False)
class Settings:
    """One JSON object from each file that has any. A null counts as absent, and files must not disagree."""

    by_file: Mapping[str, Mapping[str, Any]]

    def get(self, key: str, kind: type[T], default: Any = _REQUIRED) -> T:
        names = [*(old for old, new in _SYNONYMS.items() if new == key), key]
        found: list[tuple[str, Any]] = [
            (file, value.lower() if kind is str and isinstance(value, str) else value)
            for file, values in self.by_file.items()
            for value in map(values.get, names)
            if value is not None
        ]
        if not found and default is _REQUIRED:
            raise InvalidInput(f"the setting {key} is missing from {' and '.join(self.by_file)}")
        for file, value in found:
            if type(value) is not kind:
                raise InvalidInput(
                    f"{file} gives {key} as {reprlib.repr(value)}, which is not {_KINDS[kind]}"
                )
            if value != found[0][1]:
                first, other = reprlib.repr(found[0][1]), reprlib.repr(value)
                raise InvalidInput(f"{found[0][0]} gives {key} as {first}, and {file} gives it as {other}")
        result: T = found[0][1] if found else default
        return result

    def one_of(self, key: str, known: Collection[T], default: Any = _REQUIRED) -> T:
        value: T = self.get(key, type(next(iter(known))), default)
        if value not in known:
            raise Unsupported(f"its {key} is {reprlib.repr(value)}, and gemm reads only {listed(known)}")
        return value

    def within(self, key: str) -> Settings:
        return Settings({f"{key} in {next(iter(self.by_file))}": self.get(key, dict, {})})

    def members(self) -> dict[str, Settings]:
        """Those of an object that holds only objects."""
        return {key: self.within(key) for values in self.by_file.values() for key in values}

    def overridden(self, own: Settings) -> Settings:
        keys = {_SYNONYMS.get(key, key) for values in own.by_file.values() for key in values}
        rest = {
            file: {key: value for key, value in values.items() if _SYNONYMS.get(key, key) not in keys}
            for file, values in self.by_file.items()
        }
        return Settings({**rest, **own.by_file})

    def block(self, key: str) -> tuple[int, int]:
        sides = self.get(key, list)
        if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
            raise InvalidInput(f"its {key} is {reprlib.repr(sides)}, and should be two positive sizes")
        return sides[0], sides[1]


def read_settings(folder: Path) -> tuple[str | None, Settings]:
    """The quantisation method, or None if no file names one, and its settings."""
    by_file: dict[str, Mapping[str, Any]] = {}
    if (folder / "config.json").exists():
        model = Settings({"config.json": read_json(folder / "config.json")})
        for part in (model, model.within("text_config")):
            if found := part.get("quantization_config", dict, {}) or part.get("compression_config", dict, {}):
                by_file.setdefault("config.json", found)
    for name in (name for name in _SIDE_FILES if (folder / name).exists()):
        whole = read_json(folder / name)
        by_file[name] = Settings({name: whole}).get("quantization", dict, whole)
    settings, implied = Settings(by_file), [_SIDE_FILES[name] for name in by_file if name in _SIDE_FILES]
    if not by_file:
        return None, settings
    return settings.get("quant_method", str, implied[0] if len(implied) == 1 else _REQUIRED), settings


def read_json(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file() or path.stat().st_size > MAX_JSON_BYTES:
            raise InvalidInput(f"{path.name} must be a plain file of at most {MAX_JSON_BYTES:,} bytes")
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except InvalidInput:
        raise
    except OSError as error:
        raise InvalidInput(f"cannot read {path.name}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InvalidInput(f"{path.name} should hold one JSON object")
    return content


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    for key, value in pairs:
        if content[key] is not value and content[key] != value:
            raise ValueError(f"it gives {key} two values")
    return content
