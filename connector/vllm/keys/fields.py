"""Reads vLLM's configuration through the table of its fields, whichever of them a release has."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from kvshm.connector.vllm.keys.field_table import SECTIONS, Section


def section_at(config: Any, path: str) -> Any:
    for step in filter(None, path.split(".")):
        config = getattr(config, step, None)
    return config


def names(row: Section, *roles: str) -> list[str]:
    listed = (getattr(row, role) for role in roles)
    return [name for x in listed for name in (x.split() if isinstance(x, str) else x)]


def values(config: Any, role: str) -> dict[str, dict[str, Any]]:
    """By section. A field that this release or engine lacks is None."""
    return {
        path: {name: getattr(section_at(config, path), name, None) for name in names(row, role)}
        for path, row in SECTIONS.items()
        if getattr(row, role)
    }


def reasons(config: Any, role: str) -> Iterator[str]:
    """Why this engine is known `by_content`, or `uncached`."""
    for path, found in values(config, role).items():
        yield from (getattr(SECTIONS[path], role)[name] for name in found if found[name])


def classified(path: str) -> set[str]:
    nested = (other.rpartition(".") for other in SECTIONS if other)
    sections = {name for parent, _, name in nested if parent == path}
    return {*names(SECTIONS[path], *Section._fields), *sections}


def set_and_not_known_harmless(config: Any) -> dict[str, Any]:
    """By path, the fields that are set, of those that are unknown or `keyed_if_set`."""
    found: dict[str, Any] = {}
    for path, row in SECTIONS.items():
        skipped = classified(path) - set(names(row, "keyed_if_set"))
        section = section_at(config, path)
        if isinstance(section, Mapping):
            found |= {f"{path}.{k}": v for k, v in section.items() if k not in skipped}
        elif dataclasses.is_dataclass(section):
            for field in dataclasses.fields(section):
                if field.name not in skipped and _is_set(section, field):
                    found[f"{path}.{field.name}"] = getattr(section, field.name)
        elif section is not None:
            found[path] = section
    return found


def _is_set(section: Any, field: dataclasses.Field[Any]) -> bool:
    if not hasattr(section, field.name):
        return False
    value = getattr(section, field.name)
    default: Any = field.default
    if hasattr(default, "default_factory"):  # pydantic's Field
        default = dataclasses.MISSING if default.default_factory else default.default
    if default is dataclasses.MISSING:  # a factory may read the environment, so it proves nothing
        return not (isinstance(value, list | dict | set) and not value)
    return type(value) is not type(default) or bool(value != default)
