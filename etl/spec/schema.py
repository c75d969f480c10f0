"""The spec as a JSON Schema, for editors, with every installed feature type and format. The build checks more."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from etl.features.registry import FEATURES
from etl.options import no_boolean
from etl.sources.registry import FORMATS
from etl.spec.model import Benchmark, Source, SourceEntry, Spec, Table

_KINDS = ["string", "number", "boolean", "array"]


class _WithShortForms(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        """Allow other JSON types for a value that is converted before validation, such as `2GiB` or a bare path."""
        strict = super().function_before_schema(schema)
        if schema["function"]["function"] is no_boolean:
            return strict
        others = [{"type": [kind for kind in _KINDS if kind != strict.get("type")]}]
        # One block may stand for a list of them.
        return {"anyOf": [strict, *others, *([strict["items"]] if "$ref" in strict.get("items", ()) else ())]}


def json_schema() -> dict[str, Any]:
    features = {name: kind for name in FEATURES.names() if (kind := FEATURES.get(name))}
    formats = {name: model for name in FORMATS.names() if (model := FORMATS.get(name))}
    models: list[Any] = [Spec, Source, SourceEntry, Table, Benchmark, *features.values(), *formats.values()]
    refs, shared = models_json_schema([(model, "validation") for model in models], schema_generator=_WithShortForms)
    definitions = shared["$defs"]
    for found in definitions.values():
        # Beside `anyOf`, where pydantic may put it, this keyword sees no properties and so refuses every key.
        if "anyOf" in found and "additionalProperties" in found:
            found["anyOf"][0]["additionalProperties"] = found.pop("additionalProperties")

    def definition(model: Any) -> dict[str, Any]:
        found = definitions[refs[model, "validation"]["$ref"].rpartition("/")[2]]
        # A model with a short form is the first of two choices.
        return found["anyOf"][0] if "anyOf" in found else found

    options: dict[str, list[Any]] = {}
    for key, option in (pair for kind in formats.values() for pair in definition(kind).get("properties", {}).items()):
        if option not in options.setdefault(key, []):
            options[key].append(option)
    for source in map(definition, (Source, SourceEntry, Table, Benchmark)):
        source["properties"] = {
            key: forms[0] if len(forms) == 1 else {"anyOf": forms} for key, forms in options.items()
        } | source["properties"]
        source["properties"]["format"] = {
            "enum": [*formats, None],
            "description": source["properties"]["format"]["description"],
        }
        source["additionalProperties"] = False

    spec = definition(Spec)
    spec["required"].remove("source")
    spec["oneOf"] = [{"required": ["source"]}, {"required": ["sources"]}]
    spec["properties"]["features"]["additionalProperties"] = {
        "type": "object",
        "required": ["type"],
        "properties": {"type": {"enum": list(features)}},
        "allOf": [
            {"if": {"properties": {"type": {"const": name}}, "required": ["type"]}, "then": refs[kind, "validation"]}
            for name, kind in features.items()
        ],
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **spec, "title": "shard-etl spec", **shared}
