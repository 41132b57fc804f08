"""What a cubin or an hsaco says of its own kernel, read as a driver reads it."""

import ctypes
import json
import struct
from typing import NamedTuple

from fusile.backends.triton.runtime.toolchain import Binary

_STAND_IN = b"stand-in"
_CUDA, _AMDGPU = 190, 224


class Description(NamedTuple):
    architecture: str
    name: str
    parameters: tuple
    """The bytes in each."""
    threads: int


def stand_in(source, variant, architecture, store=None):
    """In place of `toolchain.build`, for tests that have no time to compile."""
    kernel, threads = variant.kernel, variant.config.warps * architecture.lanes
    parameters = [8] * len(kernel.buffers) + [8 if variant.is_wide else 4] * len(kernel.symbols) + [8, 8]
    text = json.dumps([str(architecture), kernel.name, parameters, threads, hash((source, variant))]).encode()
    return Binary(kernel.name, _STAND_IN + text + b"\0", threads, 0, 2, 32, 0, 1.0)


def image_at(address):
    """A driver is given no length."""
    if ctypes.string_at(address, len(_STAND_IN)) == _STAND_IN:
        return ctypes.string_at(address) + b"\0"
    if ctypes.string_at(address, 4) != b"\x7fELF":
        return None
    programs, sections, _, _, *sizes = struct.unpack_from("<QQIHHHHH", ctypes.string_at(address, 64), 32)
    return ctypes.string_at(address, max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]))


def describe(image):
    if image.startswith(_STAND_IN):
        architecture, name, parameters, threads, _ = json.loads(image[len(_STAND_IN) : -1])
        return Description(architecture, name, tuple(parameters), threads)
    return {_CUDA: _cubin, _AMDGPU: _hsaco}[struct.unpack_from("<H", image, 18)[0]](image, _sections(image))


def _sections(image):
    (start,), (size, count, names) = struct.unpack_from("<Q", image, 40), struct.unpack_from("<HHH", image, 58)
    headers = [struct.unpack_from("<I20xQQ", image, start + size * number) for number in range(count)]
    table = image[headers[names][1] :]
    return {table[name : table.index(0, name)].decode(): image[at : at + length] for name, at, length in headers}


def _cubin(image, sections):
    (flags,) = struct.unpack_from("<I", image, 48)
    capability = (flags >> 8 if image[8] >= 8 else flags) & 0xFF  # It moved in version 8 of the ABI.
    for section, records in sections.items():
        parameters, threads, at = {}, None, 0
        while section.startswith(".nv.info.") and at < len(records):
            form, attribute, size = struct.unpack_from("<BBH", records, at)
            if attribute == 0x17:  # EIATTR_KPARAM_INFO
                ordinal, _, packed = struct.unpack_from("<HHI", records, at + 8)
                parameters[ordinal] = packed >> 18
            elif attribute == 0x10:  # EIATTR_REQNTID
                (threads,) = struct.unpack_from("<I", records, at + 4)
            at += 4 + (size if form == 4 else 0)
        if threads:
            sizes = tuple(parameters[ordinal] for ordinal in range(len(parameters)))
            return Description(f"cuda:sm_{capability}", section.removeprefix(".nv.info."), sizes, threads)
    raise ValueError("the cubin has no kernel")


def _hsaco(image, sections):
    (name_size,) = struct.unpack_from("<I", sections[".note"])
    metadata = _unpack(iter(sections[".note"][12 + -(-name_size // 4) * 4 :]))
    (kernel,) = metadata["amdhsa.kernels"]
    sizes = tuple(each[".size"] for each in kernel[".args"] if not each[".value_kind"].startswith("hidden_"))
    architecture = metadata["amdhsa.target"].rpartition("-gfx")[2].partition(":")[0]
    return Description(f"rocm:gfx{architecture}", kernel[".name"], sizes, kernel[".max_flat_workgroup_size"])


def _unpack(stream):
    """As much of MessagePack as LLVM writes."""

    def number(width):
        return int.from_bytes(bytes(next(stream) for _ in range(width)), "big")

    tag = next(stream)
    if tag < 0x80:
        return tag
    if tag in (0xC2, 0xC3):
        return tag == 0xC3
    if 0xCC <= tag <= 0xCF:
        return number(1 << tag - 0xCC)
    if tag < 0x90 or tag == 0xDE:
        return {_unpack(stream): _unpack(stream) for _ in range(number(2) if tag == 0xDE else tag & 15)}
    if tag < 0xA0 or tag == 0xDC:
        return [_unpack(stream) for _ in range(number(2) if tag == 0xDC else tag & 15)]
    length = tag & 31 if tag < 0xC0 else number({0xD9: 1, 0xDA: 2}[tag])
    return bytes(next(stream) for _ in range(length)).decode()
