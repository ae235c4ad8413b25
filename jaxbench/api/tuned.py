"""Implement `jb.tuned`, which looks up the saved result of `jaxbench tune`."""

import warnings
from importlib import metadata
from os import PathLike, fspath
from typing import Any

from jaxbench.define.grid import format_case_name
from jaxbench.define.labels import deserialize_axis_value, format_label
from jaxbench.errors import UsageError, suggest_choice
from jaxbench.formats.read import read_winners
from jaxbench.system.devices import get_default_device_kind
from jaxbench.text import format_list


class NotTuned(UsageError, LookupError):
    """The file is unreadable, or has no tuning result for the requested case on this device."""


def tuned(file: str | PathLike[str], family: str, /, **axes: Any) -> dict[str, Any]:
    """Return the best value of each tuned axis, as `jaxbench tune` saved it in `file`.

    `axes` gives the values of the axes of `family` that were not tuned. Raise `NotTuned`, a
    LookupError, if `file` is unreadable or has no winner for those values on JAX's default device.
    Of several winners, prefer one for the installed JAX version, and then a confirmed one. Warn if
    the winner was tuned with another version of JAX.
    """
    try:
        groups, device = read_winners(path := fspath(file)), get_default_device_kind()
    except UsageError as error:
        raise NotTuned(error) from None
    families = [group["family"] for group in groups]
    if not (groups := [group for group in groups if group["family"] == family]):
        raise NotTuned(f"{path} has no family {family}.{suggest_choice(family, families)}")
    tuned_devices = format_list(sorted({group["device"] for group in groups}))
    if not (groups := [group for group in groups if group["device"] == device]):
        raise NotTuned(
            f"{path} has {family} for {tuned_devices}, but this device is {device}; "
            "run jaxbench tune on this device"
        )
    labels = {
        axis: format_label(
            value.item() if getattr(value, "shape", 0) == () and hasattr(value, "item") else value
        )
        for axis, value in axes.items()
    }
    name = _format_group_name(family, labels)
    available_names = format_list(
        [*dict.fromkeys(_format_group_name(family, group["axes"]) for group in groups)]
    )
    if not (groups := [group for group in groups if group["axes"] == labels]):
        raise NotTuned(
            f"{path} has no {name} for {device}, only {available_names}; "
            "run jaxbench tune with the requested axis values"
        )
    jax_version = metadata.version("jax")
    group = min(
        groups,
        key=lambda group: (
            not group["best"],
            group["jax"] != jax_version,
            not group["is_confirmed"],
        ),
    )
    if not group["best"]:
        raise NotTuned(f"{path} has no winner for {name}: no candidate was verified as correct")
    if group["jax"] != jax_version:
        message = f"{name} was tuned with JAX {group['jax']}, and this is {jax_version}"
        warnings.warn(message, stacklevel=2)
    return {axis: deserialize_axis_value(value) for axis, value in group["values"].items()}


def _format_group_name(family: str, labels: dict[str, str]) -> str:
    return format_case_name(family, {axis: (label, None) for axis, label in labels.items()})
