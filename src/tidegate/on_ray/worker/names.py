"""Ray knows only the stand-ins' names. These are those of the code that they stand in for."""

from __future__ import annotations

from typing import Any

from tidegate.usercode.function_names import full_name

_full_names: dict[str, str] = {}


def note(name: str, target: Any) -> None:
    _full_names[name] = full_name(target)


def translate(rays_name: str | None) -> str | None:
    if not rays_name or not rays_name.startswith(f"{__package__}."):
        return rays_name
    _module, name, *method = rays_name.removeprefix(f"{__package__}.").split(".")
    return ".".join([_full_names.get(name, name), *method])
