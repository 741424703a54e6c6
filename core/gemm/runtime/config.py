"""Reading the `config=` argument against a backend's configuration type."""

from __future__ import annotations

import dataclasses
import numbers
import typing
from collections.abc import Mapping
from typing import Any

from gemm.contract import Backend
from gemm.errors import InvalidInput

#: Fields of a configuration that the caller has fixed, as (name, value), in order of name.
Fixed = tuple[tuple[str, Any], ...]

#: The values of an environment variable that turn its feature off.
OFF = ("off", "none", "no", "false", "0")

BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


class _Fields(Fixed):
    """What `fixed_fields` gives, and so accepts as it is. It refuses any other tuple."""


def fixed_fields(config: object) -> Fixed:
    """Accept "k=v,k=v", a mapping, or a configuration such as `plan.config`."""
    if isinstance(config, _Fields):
        return config
    if isinstance(config, str):
        pairs = [item.partition("=") for item in config.split(",") if item.strip()]
        if malformed := next((name for name, equals, _ in pairs if not equals), None):
            raise InvalidInput(f"a config is written as name=value,name=value; {malformed!r} has no value")
        items = [(name, value.strip()) for name, _, value in pairs]
    elif isinstance(config, Mapping):
        items = list(config.items())
    elif dataclasses.is_dataclass(config) and not isinstance(config, type):
        items = [(field.name, getattr(config, field.name)) for field in dataclasses.fields(config)]
    else:
        raise InvalidInput(f"config must be a mapping, or text such as 'tile_n=128', not {config!r}")
    fields = {str(name).strip().lower().replace("-", "_"): value for name, value in items}
    if len(fields) < len(items):
        raise InvalidInput(f"config gives one field twice: {config!r}")
    for name, value in fields.items():
        if not isinstance(value, (str, numbers.Integral)):
            raise InvalidInput(
                f"config field {name} must be a whole number, a boolean or text, not {value!r}"
            )
    # True equals 1, so as a key it would find the plan of a field that takes only numbers.
    return _Fields(sorted((name, str(x) if isinstance(x, bool) else x) for name, x in fields.items()))


def typed_fields(fixed: Fixed, backend: Backend) -> dict[str, Any]:
    """Give each value the type of its field."""
    if not fixed:
        return {}
    hints = typing.get_type_hints(backend.config_type)
    types = {field.name: hints[field.name] for field in dataclasses.fields(backend.config_type)}
    for name, _ in fixed:
        if name not in types:
            known = f"its fields are {', '.join(types)}" if types else "it has nothing to configure"
            raise InvalidInput(f"backend {backend.name} has no config field {name!r}; {known}")
    return {name: _typed(name, value, types[name]) for name, value in fixed}


def config_text(config: Any) -> str:
    """A configuration in the form that `config=` and `--config` read."""
    return ",".join(f"{name}={str(value).lower()}" for name, value in dataclasses.asdict(config).items())


def _typed(name: str, value: object, kind: Any) -> object:
    text = str(value).lower()
    choices = typing.get_args(kind)
    try:
        if choices:
            return {str(choice).lower(): choice for choice in choices}[text]
        if kind is bool:
            return BOOLEANS[text]
        if kind is not int:
            return str(value)
        if abs(number := int(text)) < 1 << 31:
            return number
    except (KeyError, ValueError):
        wanted = " or ".join(map(str, choices)) or ("true or false" if kind is bool else "a whole number")
        raise InvalidInput(f"config field {name} takes {wanted}, not {value!r}") from None
    raise InvalidInput(f"config field {name} does not fit in 32 bits: {value}")
