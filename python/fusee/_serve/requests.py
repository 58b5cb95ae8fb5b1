"""The bodies of requests, with their limits. A field that is not here is an error, and so is any other value."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MOST_BODY_BYTES = 8 << 20
MOST_SCHEMA_BYTES = 64 << 10
MOST_TEXTS = 2048
MOST_CHOICES = 16

_Count = Annotated[int, Meta(ge=1, le=2**31)]
_Alternatives = Annotated[int, Meta(ge=0, le=20)]
_Stop = Annotated[str, Meta(min_length=1, max_length=256)]
_Empty = Annotated[list[Any], Meta(max_length=0)]
_Zero = Annotated[float, Meta(ge=0, le=0)]


class Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Request(Strict, kw_only=True):
    # It may be left out if only one model has the task.
    model: str | None = None
    # It names the caller's own user, and changes no answer.
    user: str | None = None


class StreamOptions(Strict):
    include_usage: bool | None = None


class JsonSchema(Strict, kw_only=True):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Strict, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Generation(Request, kw_only=True):
    max_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=0, le=2**31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[str, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)] | None = None
    seed: int | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    # Clients send these at the values that do nothing.
    frequency_penalty: _Zero | None = None
    presence_penalty: _Zero | None = None


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict, kw_only=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None
    # A client that sends a reply back as it got it has these too.
    refusal: None = None
    audio: None = None
    function_call: None = None
    tool_calls: _Empty | None = None
    annotations: _Empty | None = None


class Chat(Generation, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=4096)]
    max_completion_tokens: _Count | None = None
    logprobs: bool | None = None
    top_logprobs: _Alternatives | None = None
    tools: _Empty | None = None
    tool_choice: Literal["none", "auto"] | None = None
    store: bool | None = None


class Completion(Generation, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    logprobs: _Alternatives | None = None
    echo: bool | None = None
    best_of: Literal[1] | None = None


class Embedding(Request, kw_only=True):
    input: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: _Count | None = None
    prompt_name: str | None = None


class Rerank(Request, kw_only=True):
    query: str
    documents: Annotated[list[str], Meta(min_length=1, max_length=MOST_TEXTS)]
    top_n: _Count | None = None
    return_documents: bool | None = None
