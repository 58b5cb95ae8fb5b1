"""An inference compiler for PyTorch: `torch.compile(model, backend="fusee")`."""

import os
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any

import fusee._native as _native  # noqa: F401 (mypy finds an extension module only through this)
from fusee._files.loaded_model import load
from fusee._generation.engine import Engine
from fusee._native import Explanation, Node, counters, synchronize
from fusee._profile.benchmark import benchmark

if TYPE_CHECKING:
    from fusee._library.library import Library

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
    """`Library` needs PyTorch, which `import fusee` does not load."""
    if name == "Library":
        from fusee._library.library import Library

        return Library
    raise AttributeError(f"module 'fusee' has no attribute {name!r}")


def compile(model_or_class: Any = None, /, dynamic_dims: dict[Any, Any] | None = None, **options: Any) -> Any:
    """Compiles a module or a function, or decorates a module's class. It is traced at its first call.

    Dimension 0 of each tensor argument may vary, and so may any size that is seen to, unless `dynamic_dims` says which.
    """
    from fusee._core.options import parse_options
    from fusee._direct.compiled_module import compile_anything

    if model_or_class is None:
        return lambda target: compile(target, dynamic_dims, **options)
    return compile_anything(model_or_class, dynamic_dims, parse_options(None, options))


def warm_up(compiled: Any, /, *args: Any, **kwargs: Any) -> None:
    """Builds all that `fusee.compile` needs for calls like this one, without making it. Later calls never compile."""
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

    With `task="generate"`, the file is for `fusee.Engine`, and keywords may also be its default settings.
    """
    if task is None:
        from fusee._files.export import export

        return export(model, args, kwargs, path, dynamic_shapes, options)
    if task != "generate":
        raise ValueError(f'fusee.export has no task {task!r}. There is only "generate".')
    if args or kwargs or dynamic_shapes:
        raise TypeError('fusee.export takes no example inputs or dynamic_shapes with task="generate".')
    from fusee._files.generation_export import export_for_generation

    export_for_generation(model, path, options)


def release_weights(model: Any) -> int:
    """Frees the weights that compiled code reads only in packed form, and returns their bytes. Eager then fails."""
    from fusee._core.frozen import release_weights

    return release_weights(model)


def explain(
    model: Callable[..., Any], /, *args: Any, fusee_options: dict[str, Any] | None = None, **kwargs: Any
) -> Explanation:
    """Compiles `model`, calls it once without gradients, and tells what became of it: print that, or `save` it."""
    from fusee._profile.explain import explain

    return explain(model, args, kwargs, {} if fusee_options is None else fusee_options)
