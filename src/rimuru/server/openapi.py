"""The server's own OpenAPI description."""

from collections.abc import Mapping

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core.core_schema import TaggedUnionSchema

from rimuru.text.fields import Fields, Json


class _Schemas(GenerateJsonSchema):
    def tagged_union_schema(self, schema: TaggedUnionSchema) -> JsonSchemaValue:
        """`Other` overlaps the classes beside it, which `oneOf` forbids."""
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}


def describe(app: FastAPI, bodies: Mapping[str, type[Fields]], root_path: str) -> Json:
    """The routes read their bodies themselves, so FastAPI knows nothing of those."""
    servers = [{"url": root_path}] if root_path else None
    description = get_openapi(title=app.title, version=app.version, routes=app.routes, servers=servers)
    references, schemas = models_json_schema(
        [(kind, "validation") for kind in bodies.values()],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Schemas,
    )
    description.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    for path, kind in bodies.items():
        content = {"application/json": {"schema": references[kind, "validation"]}}
        description["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    return description
