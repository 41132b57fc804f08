"""Writing small GGUF files with the gguf package."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

_HALF_FIELDS = {"Q4_K": (0, 2), "Q6_K": (208,)}
"""Where a block of a type that the gguf package cannot quantise to has its float16 scales."""


def encoded(values, kind):
    """The stored form of `values`. For a K type, it is random blocks of about their size."""
    if kind not in _HALF_FIELDS:
        return gguf.quants.quantize(values, Type[kind])
    random = np.random.default_rng(abs(int(values.flat[0] * 1e6)))
    size, size_in_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = random.integers(0, 256, (values.size // size, size_in_bytes), np.uint8)
    for start, scale in zip(_HALF_FIELDS[kind], (2e-3, 1.5e-2) if kind == "Q4_K" else (6e-4,)):
        scales = random.uniform(0.5, 1, (len(blocks), 1)) * values.std() * scale * 2
        blocks[:, start : start + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def decoded(data, kind):
    return gguf.quants.dequantize(data, Type[kind])


def write(path, architecture="llama", metadata=None, tensors=None, **options):
    """`tensors` holds arrays, or pairs of stored bytes and a type. A value of None leaves its entry out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (metadata or {}).items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=Type[tensor[1]])
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
