"""Convert the informal parameter schemas in public tool-calling data sets to JSON Schema."""

import re
from typing import Any

from sae_lens_transcoders.data.conversation import Tool

_SPELLINGS = {
    "object": "dict hashmap hashtable map",
    "array": "list tuple set arraylist queue stack",
    "string": "str char",
    "integer": "int long bigint",
    "number": "float double",
    "boolean": "bool",
    "null": "none",
}
_TYPES = {name: kind for kind, names in _SPELLINGS.items() for name in (kind, *names.split())}


def with_json_schema(tool: Tool) -> Tool:
    """The tool with its parameters as JSON Schema. A schema that is already valid is unchanged."""
    function = tool.get("function", {})
    if not isinstance(parameters := function.get("parameters"), dict):
        return tool
    if _is_flat(parameters):
        required = [name for name, one in parameters.items() if not _is_optional(one)]
        parameters = {"type": "object", "properties": parameters, "required": required}
    return tool | {"function": function | {"parameters": _schema(parameters)}}


def _is_flat(parameters: dict[str, Any]) -> bool:
    """Whether this is xLAM's form, which maps each parameter's name directly to its schema.

    Looking for a `type` key would not do, because a parameter may be named `type`.
    """
    schemas = parameters.values()
    return bool(schemas) and all(
        isinstance(one, dict) and isinstance(one.get("type"), str) for one in schemas
    )


def _is_optional(parameter: dict[str, Any]) -> bool:
    said = parameter.get("required")
    is_implied = "default" in parameter or "optional" in parameter["type"].lower()
    return not said if isinstance(said, bool) else is_implied


def _schema(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_schema, schema))
    if isinstance(schema, str):
        schema = {"type": schema}
    if not isinstance(schema, dict):
        return schema
    result = {k: v for k, v in schema.items() if v is not None or k in ("default", "const")}
    if not isinstance(result.get("required", []), list):
        del result["required"]
    for key in {"items", "additionalProperties", "anyOf", "oneOf", "allOf"} & set(result):
        result[key] = _schema(result[key])
    for key in {"properties", "$defs", "definitions"} & set(result):
        if isinstance(result[key], dict):
            result[key] = {name: _schema(one) for name, one in result[key].items()}
    return _with_known_type(result) if isinstance(result.get("type"), str) else result


def _with_known_type(schema: dict[str, Any]) -> dict[str, Any]:
    """Translate the type's name. One that JSON Schema lacks is added to the description.

    For example, `List[int]` becomes "array", and the description ends in "(List[int])".
    """
    spelled = re.sub(r",\s*(optional|default).*", "", schema["type"]).strip()
    name, bracket, _ = spelled.lower().partition("[")
    result = schema | {"type": _TYPES.get(name)}
    if result["type"] is None:
        del result["type"]
    if bracket or name not in (*_TYPES, "any", ""):
        result["description"] = f"{schema.get('description', '')} ({spelled})".strip()
    return result
