"""The user's names, made safe for C and C++."""

from __future__ import annotations

import ctypes
import functools
import re
import unicodedata
from collections.abc import Sequence

from fusile.errors import make_error
from fusile.tools.exporting.interface import Parameter

_LONGEST = 200
"""With a prefix and a suffix, it is still the name of a file."""

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
    concept const const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else
    enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid
    typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq"""
_MACROS = """
    BUFSIZ EDOM EILSEQ EOF ERANGE FILE I INFINITY NAN NDEBUG NULL complex errno i386 imaginary linux math_errhandling
    noreturn stderr stdin stdout unix"""
_TAKEN = frozenset(f"{_KEYWORDS} {_MACROS}".split())
_TAKEN_PATTERN = re.compile(r"(u?int\w*|size|ssize|ptrdiff|wchar|char\d+)_t|FUSILE_\w+|M_[A-Z0-9_]+|[A-Z0-9]+_M(IN|AX)")

_TAKEN_BY_GLOBALS = frozenset(
    """main std assert offsetof alloca atexit fpclassify isfinite isgreater isgreaterequal isless islessequal
    islessgreater isnormal isunordered issubnormal iszero signbit va_arg va_copy va_end va_list va_start lerp beta
    c m dl rt gcc pthread ctype endian fenv features inttypes limits locale malloc math memory sched search stdarg
    stdatomic stdbool stddef stdint stdio stdlib string strings tgmath threads unistd wchar""".split()
)
"""Beside the C library's symbols: its other names, and those whose `NAME.h` or `libNAME.so` would hide the system's."""


def function_name(given: str | None, default: str) -> str:
    """The name that the user has given, which must serve as it is, or else one made from `default`."""
    if not isinstance(given, str | None):
        raise make_error(f"The name {given!r} is not a string.", 'pass one, as in name="predict".', TypeError)
    name = _word(default if given is None else given, "function")[:_LONGEST]
    if _is_taken(name) or name in _TAKEN_BY_GLOBALS or name.startswith("fusile_") or _is_in_libc(name):
        cause, name = f"C or its library already uses the name {name!r}.", f"fs_{name}"
    else:
        cause = f"{given!r} cannot name a function in C."
    if given not in (None, name):
        raise make_error(cause, f"give it another name, such as {name!r}.", ValueError)
    return name


def parameter_names(parameters: Sequence[Parameter]) -> list[str]:
    """`model.layers[0].w` gives `model_layers_0_w`. Where two want one name, a path that is that very name gets it."""
    words = [_word(parameter.path, "value") for parameter in parameters]
    positions: dict[str, int] = {}
    for position in sorted(range(len(words)), key=lambda n: words[n] != parameters[n].path):
        word = words[position]
        name, count = f"{word}_" if _is_taken(word) else word, 1
        while name in positions:
            count += 1
            name = f"{word}_{count}"
        positions[name] = position
    return sorted(positions, key=positions.__getitem__)


def _word(text: str, kind: str) -> str:
    """C reserves the names that start with an underscore, and C++ those that have two in a row."""
    word = "_".join(re.findall("[A-Za-z0-9]+", "".join(map(_in_ascii, unicodedata.normalize("NFKD", text)))))
    return word if word[:1].isalpha() else f"{kind}_{word}".rstrip("_")


def _in_ascii(character: str) -> str:
    if character.isascii():
        return character
    if unicodedata.combining(character):
        return ""
    if greek := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(character, "")):
        letter = greek[2].replace("LAMDA", "LAMBDA")
        return f"_{letter.lower() if greek[1] == 'SMALL' else letter.title()}_"
    return f"_u{ord(character):04x}_"


def _is_taken(name: str) -> bool:
    return name in _TAKEN or _TAKEN_PATTERN.fullmatch(name) is not None


def _is_in_libc(name: str) -> bool:
    """A function of such a name would take the place of the C library's, in the whole of the host program."""
    return any(hasattr(library, name) for library in _c_libraries())


@functools.cache
def _c_libraries() -> list[ctypes.CDLL]:
    try:
        return [ctypes.CDLL("libc.so.6"), ctypes.CDLL("libm.so.6")]
    except OSError:  # It is not glibc, so all that this process has loaded must do.
        return [ctypes.CDLL(None)]
