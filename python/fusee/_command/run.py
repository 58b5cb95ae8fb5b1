"""`fusee run FILE --text ...`: one request."""

import json
from typing import Any

from fusee._text.encoder import Encoder
from fusee._text.generator import TextGenerator
from fusee._text.task_file import TaskFile

# What a model without a chat template writes unless asked, since it may never stop.
_COMPLETION_TOKENS = 128


def run(
    path: str,
    texts: list[str],
    as_json: bool,
    query: str | None = None,
    max_tokens: int | None = None,
    prompt_name: str | None = None,
    **loading: Any,
) -> None:
    file, loading = TaskFile.read(path), {name: value for name, value in loading.items() if value}
    task = file.task["name"]
    if (query is not None) != (task == "rerank"):
        raise ValueError(f"{path} is to {task}, and so {'needs' if query is None else 'takes no'} --query.")
    if prompt_name is not None and task != "embed":
        raise ValueError(f"{path} is to {task}, and so takes no --prompt-name.")
    if task == "generate":
        return _reply(TextGenerator(file, **loading), texts, max_tokens, as_json)
    if max_tokens is not None:
        raise ValueError(f"{path} is to {task}, and so takes no --max-tokens.")
    encoder = Encoder(file, **loading)
    rows = encoder.rows_of(texts, prompt_name) if query is None else encoder.rows_of_pairs(query, texts)
    results = encoder.run(rows).tolist()
    key = "embeddings" if query is None else "scores"
    print(json.dumps({key: results}) if as_json else "\n".join(map(json.dumps, results)))


def _reply(generator: TextGenerator, texts: list[str], max_tokens: int | None, as_json: bool) -> None:
    if len(texts) > 1 or (max_tokens is not None and max_tokens < 1):
        raise ValueError("a reply takes one --text, and --max-tokens of 1 or more.")
    if generator.file.chat_template:
        prompt, context = generator.tokens_of_chat([{"role": "user", "content": texts[0]}]), []
    else:
        prompt = context = generator.tokens_of_text(texts[0])
        max_tokens = max_tokens or min(_COMPLETION_TOKENS, generator.file.task["max_tokens"] - len(prompt))
    request, reply = generator.engine.submit(generator.job(prompt, max_tokens, {})), generator.reply_text([], context)
    text, token = "", 0
    while token is not None and not reply.has_stopped:
        token = generator.engine.token(request, reply.token_count)
        text += (piece := reply.add([] if token is None else [token], token is None))
        if not as_json:
            print(piece, end="", flush=True)
    print(json.dumps({"text": text, "prompt_tokens": len(prompt), "new_tokens": reply.token_count}) if as_json else "")
