"""The server's description of itself, from the types that check its requests."""

from typing import Any

import msgspec

_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": list(properties), "properties": properties}


def _json(description: str, schema: Any) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _list(**properties: Any) -> dict[str, Any]:
    return {"type": "array", "items": _object(**properties)}


_ERROR = _json("A refusal or a failure", _object(error=_object(message=_TEXT, type=_TEXT, param={}, code={})))
_USAGE = _object(prompt_tokens=_INTEGER, total_tokens=_INTEGER)
_REASON = {"enum": ["stop", "length"]}
_LISTS = {
    "/v1/chat/completions": {"choices": _list(index=_INTEGER, message=_object(content=_TEXT), finish_reason=_REASON)},
    "/v1/completions": {"choices": _list(index=_INTEGER, text=_TEXT, finish_reason=_REASON)},
    "/v1/embeddings": {"data": _list(index=_INTEGER, embedding={"type": ["array", "string"]})},
    "/v1/rerank": {"results": _list(index=_INTEGER, relevance_score={"type": "number"})},
}


def describe(bodies: dict[str, type], models: dict[str, list[str]], has_key: bool) -> dict[str, Any]:
    """For each path, `bodies` has the type of its requests, and `models` the names that they may give."""
    schemas, components = msgspec.json.schema_components(bodies.values(), ref_template="#/components/schemas/{name}")
    answers = {
        "/v1/models": _json("The models", _object(data=_list(id=_TEXT, task=_TEXT))),
        "/health": _json("It is ready", _object(status=_TEXT)),
        "/metrics": {"description": "For Prometheus", "content": {"text/plain": {}}},
    }
    paths: dict[str, Any] = {path: {"get": {"responses": {"200": x, "default": _ERROR}}} for path, x in answers.items()}
    for path, schema in zip(bodies, schemas, strict=True):
        components[bodies[path].__name__]["properties"]["model"] = {"enum": [*models[path], None]}
        answer = _json("The answer", _object(model=_TEXT, usage=_USAGE, **_LISTS[path]))
        if "choices" in _LISTS[path]:
            answer["content"]["text/event-stream"] = {}
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        paths[path] = {"post": {"requestBody": body, "responses": {"200": answer, "default": _ERROR}}}
    paths["/health"]["get"]["security"] = []
    return {
        "openapi": "3.1.0",
        "info": {"title": "Fusee", "version": "1"},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}] * has_key,
    }
