"""What the `onnx` package knows of each operator."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from fusile.importers.onnx.errors import Unsupported, invalid

NEWEST_OPSET = 29
"""A later opset may change what an operator means and keep its signature, so it is refused."""


def domain_of(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def opsets_of(imports: Iterable[Any]) -> dict[str, int]:
    """The version of each domain that a model or a function imports."""
    import onnx

    opsets = {domain_of(entry): entry.version for entry in imports}
    for domain, version in opsets.items():
        if not 0 < version < 2**31:
            raise invalid(f"it imports version {version} of the domain {domain!r}")
    version, installed = opsets.get("", 1), onnx.defs.onnx_opset_version()
    if version > min(NEWEST_OPSET, installed):
        newest = min(NEWEST_OPSET, installed)
        package = "fusile" if version > NEWEST_OPSET else "the onnx package"
        raise Unsupported(
            f"The model uses opset {version} of ONNX, and the newest that is known is {newest}.\n"
            f"Fix: upgrade {package}, or export the model for opset {newest} or earlier."
        )
    return opsets


@functools.lru_cache(maxsize=1024)
def schema_of(domain: str, name: str, opset: int) -> Any:
    """None if there is no such operator in that opset."""
    import onnx

    return onnx.defs.get_schema(name, opset, domain) if onnx.defs.has(name, opset, domain) else None


def has_body(schema: Any) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def require_fit(
    schema: Any, label: str, inputs: tuple[str, ...], outputs: tuple[str, ...], attributes: Mapping[str, Any]
) -> None:
    """Check a node's numbers of inputs and outputs, and the names and types of its attributes."""
    fewest = sum(formal.option.name == "Single" for formal in schema.inputs)
    if not fewest <= len(inputs) <= schema.max_input:
        raise invalid(f"{label} cannot have {len(inputs)} inputs")
    if len(outputs) > schema.max_output:
        raise invalid(f"{label} cannot have {len(outputs)} outputs")
    for formal, name in zip(schema.inputs, inputs):
        if not name and formal.option.name == "Single":
            raise invalid(f"{label} lacks its input {formal.name}")
    declared = schema.attributes
    for name, attribute in attributes.items():
        if name not in declared:
            raise invalid(f"{label} has the attribute {name!r}, which its operator lacks in this opset")
        if attribute.type != declared[name].type.value:
            raise invalid(f"the attribute {name!r} of {label} is not of the type {declared[name].type.name}")
    for name, formal in declared.items():
        if formal.required and name not in attributes:
            raise invalid(f"{label} lacks its attribute {name!r}")


def alike_inputs(schema: Any, inputs: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
    """The positions of the inputs that share each type parameter."""
    formals, groups = schema.inputs if schema else [], dict[str, list[int]]()
    for position, name in enumerate(inputs if formals else ()):
        formal = formals[min(position, len(formals) - 1)]
        if name and formal.is_homogeneous:
            groups.setdefault(formal.type_str, []).append(position)
    return tuple(tuple(group) for group in groups.values() if len(group) > 1)


def body_of(node: Any, opset: int, types: Iterable[Any]) -> Any:
    """The `FunctionProto` that defines a node, given each input's element type and shape, or None."""
    import onnx

    schema = schema_of(node.domain, node.op_type, opset)
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((version for version in versions if version <= opset), default=min(versions))
    if schema.has_function:
        text = schema.get_function_with_opset_version(version)
    else:
        protos = [onnx.helper.make_tensor_type_proto(*type_) if type_ else onnx.TypeProto() for type_ in types]
        text = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [proto.SerializeToString() for proto in protos]
        )
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise Unsupported("these attributes and input types")
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function
