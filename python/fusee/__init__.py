"""An inference compiler for PyTorch: `torch.compile(model, backend="fusee")`."""

import os
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any

import fusee._native as _native  # mypy finds an extension module only in this form.
from fusee._files.loaded_model import load
from fusee._generation.engine import Engine
from fusee._native import counters
from fusee._profile.benchmark import benchmark

if TYPE_CHECKING:
    from fusee._library.library import Library
    from fusee._native import Explanation, Node, synchronize

__all__ = [
    "Engine",
    "Library",
    "Node",
    "benchmark",
    "compile",
    "counters",
    "explain",
    "export",
    "generate",
    "load",
    "release_weights",
    "synchronize",
    "warm_up",
]


def __getattr__(name: str) -> Any:
    """`Library` needs PyTorch, which `import fusee` does not load. The others need the compiler."""
    if name in ("Explanation", "Node", "synchronize"):
        return getattr(_native, name)
    if name == "Library":
        _require_compiler(name)
        from fusee._library.library import Library

        return Library
    raise AttributeError(f"module 'fusee' has no attribute {name!r}")


def _require_compiler(name: str) -> None:
    if not hasattr(_native, "Node"):
        raise RuntimeError(f"fusee.{name} needs the compiler, which fusee-runtime lacks. Install fusee in its place.")


def compile(model_or_class: Any = None, /, dynamic_dims: dict[Any, Any] | None = None, **options: Any) -> Any:
    """Compiles a module or a function, or decorates a module's class. It is traced at its first call.

    Dimension 0 of each tensor argument may vary, and so may any size that is seen to, unless `dynamic_dims` says which.
    """
    _require_compiler("compile")
    from fusee._core.options import parse_options
    from fusee._direct.compiled_module import compile_anything

    if model_or_class is None:
        return lambda target: compile(target, dynamic_dims, **options)
    return compile_anything(model_or_class, dynamic_dims, parse_options(None, options))


def warm_up(compiled: Any, /, *args: Any, **kwargs: Any) -> None:
    """Builds all that `fusee.compile` needs for calls like this one, without making it. Later calls never compile."""
    _require_compiler("warm_up")
    from fusee._direct.compiled_module import traced_in

    traced = traced_in(compiled)
    if traced is None:
        raise TypeError(f"fusee.warm_up takes what fusee.compile gives, not a {type(compiled).__name__}.")
    traced.warm_up(*args, **kwargs)


def generate(
    model: Any,
    input_ids: Any = None,
    max_new_tokens: int | EllipsisType | None = ...,
    *,
    attention_mask: Any = None,
    generation_config: Any = None,
    seed: int | None = None,
    streamer: Any = None,
    stopping_criteria: Sequence[Callable[..., Any]] | None = None,
    **settings_and_options: Any,
) -> Any:
    """The prompts with the tokens that one of transformers' models adds, as `model.generate` returns them."""
    _require_compiler("generate")
    from fusee._generation.generate import generate

    # As in transformers, None unsets what the config says.
    if max_new_tokens is not ...:
        settings_and_options["max_new_tokens"] = max_new_tokens
    named = {"generation_config": generation_config, "seed": seed, "streamer": streamer}
    return generate(
        model, input_ids, attention_mask, settings_and_options | named | {"stopping_criteria": stopping_criteria}
    )


def export(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
    path: str | os.PathLike[str] | None = None,
    dynamic_shapes: Any = None,
    *,
    task: str | None = None,
    **options: Any,
) -> None:
    """Compiles a module, or what `torch.export.export` has made of one, into a `.fusee` file.

    `examples=[...]` gives further calls, from which it finds the sizes that vary. With a `task` ("generate", "embed" or
    "rerank") it needs no examples, and the file carries the tokeniser for `fusee serve`.
    """
    _require_compiler("export")
    if task is None:
        from fusee._files.export import export

        return export(model, args, kwargs, path, dynamic_shapes, options)
    if args or kwargs or dynamic_shapes:
        raise TypeError("fusee.export takes no example inputs or dynamic_shapes with a task.")
    from fusee._tasks.export import export_task

    export_task(model, options.pop("tokenizer", None), task, path, options)


def release_weights(model: Any) -> int:
    """Frees the weights that compiled code reads only in packed form, and returns their bytes. Eager then fails."""
    _require_compiler("release_weights")
    from fusee._core.frozen import release_weights

    return release_weights(model)


def explain(
    model: Callable[..., Any], /, *args: Any, fusee_options: dict[str, Any] | None = None, **kwargs: Any
) -> "Explanation":
    """Compiles `model`, calls it once without gradients, and tells what became of it: print that, or `save` it."""
    _require_compiler("explain")
    from fusee._profile.explain import explain

    return explain(model, args, kwargs, {} if fusee_options is None else fusee_options)
