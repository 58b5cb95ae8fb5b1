"""Compares a Python function with a schema."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusee import _native
from fusee._core.internals import OpOverload, schema_of

# The types of a schema that each annotation can stand for. Other annotations are not checked.
_STANDS_FOR = {
    "Tensor": ("Tensor",),
    "int": ("int", "number"),
    "float": ("float", "number"),
    "bool": ("bool", "number"),
    "str": ("str",),
}


def check_signature(op: OpOverload, function: Callable[..., Any], place: str) -> None:
    for problem in _misfits(op, function):
        code = getattr(function, "__code__", None)
        written_at = f", written at {code.co_filename}:{code.co_firstlineno} and" if code else ""
        raise TypeError(
            f"fusee: {getattr(function, '__name__', 'the function')}{written_at} registered at {place}, does not fit "
            f"{schema_of(op)}, defined at {_native.place_of(op.name())}: {problem}."
        )


def _misfits(op: OpOverload, function: Callable[..., Any]) -> Iterator[str]:
    if not callable(function):
        yield "it cannot be called"
    try:
        signature = inspect.signature(function)
    except ValueError:
        return  # Functions that are written in C may not tell.
    arguments = schema_of(op).arguments
    try:
        bound = signature.bind(
            *(argument for argument in arguments if not argument.kwarg_only),
            **{argument.name: argument for argument in arguments if argument.kwarg_only},
        )
    except TypeError as error:
        yield str(error)
        return
    for name, argument in bound.arguments.items():
        annotation = _name_of(signature.parameters[name].annotation)
        if isinstance(argument, torch.Argument) and _contradicts(annotation, argument.type):
            yield f"its parameter '{name}' is a {annotation}, but '{argument.name}' is a {argument.type}"
    returns = schema_of(op).returns
    annotation = _name_of(signature.return_annotation)
    if annotation in _STANDS_FOR and (len(returns) != 1 or _contradicts(annotation, returns[0].type)):
        yield f"it returns a {annotation}"


def _name_of(annotation: Any) -> str:
    name = annotation if isinstance(annotation, str) else annotation.__name__ if isinstance(annotation, type) else ""
    return name.removeprefix("torch.")


def _contradicts(annotation: str, kind: Any) -> bool:
    return annotation in _STANDS_FOR and str(kind) not in _STANDS_FOR[annotation]
