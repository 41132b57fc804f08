"""What a driver says of a device, and which architecture that makes it."""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_size_t
from typing import NamedTuple

from fusile.backends.triton.runtime import driver as api
from fusile.backends.triton.runtime.architectures import ARCHITECTURES, Architecture
from fusile.backends.triton.runtime.driver import Driver
from fusile.errors import make_error


class Attributes(NamedTuple):
    name: str
    architecture: str
    """The vendor's name for it, such as `sm_90`, whether or not fusile knows it."""
    memory: int
    """In bytes."""
    processors: int


def attributes_of(driver: Driver, ordinal: int) -> Attributes:
    handle, name = driver.get(driver.device_at, c_int, ordinal), ctypes.create_string_buffer(256)
    driver.device_name(name, len(name), handle)

    def attribute(number: int) -> int:
        return driver.get(driver.device_attribute, c_int, number, handle)

    if driver.vendor == "cuda":
        architecture = f"sm_{attribute(api.CUDA_MAJOR)}{attribute(api.CUDA_MINOR)}"
    else:
        properties = ctypes.create_string_buffer(api.HIP_PROPERTIES_BYTES)
        driver.device_properties(properties, ordinal)
        # As in gfx942:sramecc+:xnack-. Triton's binaries run with either setting of each feature.
        architecture = properties.raw[api.HIP_ARCHITECTURE_OFFSET :].split(b"\0")[0].decode().split(":")[0]
    memory = driver.get(driver.device_memory, c_size_t, handle)
    return Attributes(
        name.value.decode(errors="replace"), architecture, memory, attribute(api.PROCESSORS[driver.vendor])
    )


def architecture_of(vendor: str, attributes: Attributes) -> Architecture:
    """What to compile for. A binary for one sm_8x runs on the later ones, but from sm_90 on Triton's do not."""
    name = f"{vendor}:{attributes.architecture}"
    if name[:-1] == "cuda:sm_8":
        name = max(known for known in ARCHITECTURES if known[:-1] == name[:-1] and known <= name)
    if name not in ARCHITECTURES:
        known = ", ".join(each.name for each in ARCHITECTURES.values() if each.vendor == vendor)
        cause = f"fusile does not know the architecture of this GPU ({attributes.name}), {attributes.architecture}."
        raise make_error(cause, f"use a GPU that is one of {known}, or target='cpu'.", ValueError)
    return ARCHITECTURES[name]
