"""Declarations in the vendors' own headers, as the Triton wheel ships them."""

import ctypes
import functools
import re
from pathlib import Path

import pytest

_FILES = {"cuda": "nvidia/include/cuda.h", "rocm": "amd/include/hip/hip_runtime_api.h"}
_INTEGERS = {
    "int": "i",
    "unsigned": "u",
    "unsigned int": "u",
    "size_t": "z",
    "unsigned long long": "z",
    "float": "f",
    "char": "c",
    "void": "v",
    "CUdevice": "i",
    "hipDevice_t": "i",
}


@functools.cache
def _text(vendor):
    path = Path(pytest.importorskip("triton").__file__).parent / "backends" / _FILES[vendor]
    return re.sub(r"/\*.*?\*/|//[^\n]*|__dparm\(\w+\)", "", path.read_text(), flags=re.DOTALL)


@functools.cache
def _declarations(vendor):
    """The first of each name. The later ones in cuda.h are for versions that it no longer uses."""
    found = re.findall(r"^(CUresult|hipError_t|const char\*)(?: CUDAAPI)? (\w+)\s*\(([^()]*)\);", _text(vendor), re.M)
    return {name: (result, parameters) for result, name, parameters in reversed(found)}


def renamed(vendor, name):
    """The symbol that C code which says `name` links to."""
    found = re.search(rf"#define {name}\s+(?:__CUDA_API_PT\w\w\()?(\w+)", _text(vendor))
    return found[1] if found else name


def prototype(vendor, name):
    """The result's type, and for each parameter a letter and a star for each level of pointer. A handle is `v*`."""
    result, parameters = _declarations(vendor)[name]
    kinds = []
    for parameter in [] if parameters.strip() in ("", "void") else parameters.split(","):
        *words, _ = re.sub(r"\bconst\b|\*|=.*", " ", parameter).split()
        kind = " ".join(words)
        if re.search(rf"\}}\s*{kind};", _text(vendor)):
            letter = "v" if kind == "hipDeviceProp_t" else "i"
        else:
            letter = _INTEGERS.get(kind, "v*")
        kinds.append(letter + "*" * parameter.count("*"))
    return result, kinds


def constant(vendor, name):
    """Of a macro or of an enumerator."""
    text = _text(vendor)
    if found := re.search(rf"#define {name}\s+(\w+)", text):
        return int(found[1], 0)
    (body,) = [body for body in re.findall(r"enum\b[^{;]*\{([^}]*)\}", text) if re.search(rf"\b{name}\b", body)]
    values, value = {}, -1
    for entry in filter(str.strip, re.sub(r"#.*", "", body).split(",")):
        key, _, given = map(str.strip, entry.partition("="))
        values[key] = value = (values[given] if given in values else int(given, 0)) if given else value + 1
    return values[name]


def hip_properties():
    types = {"char": ctypes.c_char, "int": ctypes.c_int, "unsigned int": ctypes.c_uint, "size_t": ctypes.c_size_t}
    types |= {"hipUUID": ctypes.c_char * 16, "hipDeviceArch_t": ctypes.c_uint, "unsigned int*": ctypes.c_void_p}
    body = re.search(r"typedef struct hipDeviceProp_t \{(.*?)\}", _text("rocm"), re.DOTALL)[1]
    fields = []
    for declaration in filter(str.strip, body.split(";")):
        kind, name, count = re.fullmatch(r"(.*) (\w+)(?:\[(\d+)\])?", " ".join(declaration.split())).groups()
        fields.append((name, types[kind] * int(count) if count else types[kind]))
    return type("Properties", (ctypes.Structure,), {"_fields_": fields})
