"""`fusee.compile` of a module, a class or a function."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from fusee._core.internals import SUBMODULES, has_hooks
from fusee._core.options import Options
from fusee._direct.arguments import DynamicDims
from fusee._direct.compiled_function import CompiledFunction
from fusee._direct.pooled_results import key_read_by
from fusee._direct.routing import Router
from fusee._direct.snapshot import OWN_ATTRIBUTE

_is_compiling = torch.compiler.is_compiling


class Kept(dict[Any, Any]):
    """What Fusee has compiled for one model, inside that model. A copy of the model starts without it."""

    def __init__(self, owner: int = 0) -> None:
        self.owner = owner

    def __reduce__(self) -> Any:
        return Kept, ()

    @staticmethod
    def by(model: Any) -> "Kept":
        kept = model.__dict__.get(OWN_ATTRIBUTE)
        if kept is None or kept.owner != id(model):
            kept = model.__dict__[OWN_ATTRIBUTE] = Kept(id(model))
        return kept


class CompiledModule(torch.nn.Module):
    """Shares its parameters with `module`, which stays as it is, and has that one's attributes."""

    def __init__(self, module: torch.nn.Module, dynamic_dims: DynamicDims, options: Options) -> None:
        super().__init__()
        traced = CompiledFunction(module, dynamic_dims, options)
        self.__dict__.update(forward=traced, _traced=traced)
        del self.__dict__["training"]
        self.__dict__[SUBMODULES]["module"] = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """`Module.__call__` would take a fifth of a small model's time to find that there are no hooks."""
        own = self.__dict__
        if has_hooks(own):
            return super().__call__(*args, **kwargs)
        forward = own["forward"]
        if type(forward) is CompiledFunction and not _is_compiling():
            return forward.serve(args, kwargs)
        return forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        module = self.__dict__.get(SUBMODULES, {}).get("module")
        if name == "module" and module is not None:
            return module
        found = getattr(module, name)
        is_own_method = type(found) is types.MethodType and found.__self__ is module
        return self._with_compiled_forward(found) if is_own_method else found

    def _with_compiled_forward(self, method: types.MethodType) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            kept, module = Kept.by(self), self.module
            # PEFT's wrapper leaves generating to the model inside it, and never calls its own `forward` for that.
            is_delegated = method.__name__ == "generate" and hasattr(type(module), "get_base_model")
            routed = module.get_base_model() if is_delegated else module
            if id(routed) not in kept or not kept[id(routed)].serves(routed):
                kept[id(routed)] = Router(routed, self.__dict__["_traced"].for_function)
            with kept[id(routed)].installed(key_read_by(method, args, kwargs)):
                result = method(*args, **kwargs)
            return self if result is module else result

        return call

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name) if name in self.__dict__ else delattr(self.module, name)

    def __bool__(self) -> bool:
        return bool(self.module)

    def __len__(self) -> int:
        return len(self.module)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__ or "module" not in self.__dict__.get(SUBMODULES, ()):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """A parent goes on to load `module` from this dict, which is its own copy, under that name."""
        own = {key.removeprefix(prefix): state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        state_dict.update({f"{prefix}module.{key}": value for key, value in own.items()})


def _passed_on(name: str) -> Callable[..., Any]:
    def method(self: CompiledModule, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.module, name)(*args, **kwargs)
        return self if result is self.module else result

    return functools.wraps(getattr(torch.nn.Module, name))(method)


# These change the model, and its class may have its own.
for _name in (
    *("train", "eval", "to", "cpu", "cuda", "half", "float", "double", "bfloat16"),
    *("add_module", "register_module", "register_buffer", "register_parameter"),
):
    setattr(CompiledModule, _name, _passed_on(_name))


def compile_anything(target: Any, dynamic_dims: Any, options: Options) -> Any:
    if isinstance(target, type):
        return _compile_class(target, dynamic_dims, options)
    if isinstance(target, CompiledModule):
        target = target.module
    if isinstance(target, torch.nn.Module):
        return CompiledModule(target, DynamicDims(target.forward, dynamic_dims), options.naming_weights_of(target))
    if not callable(target):
        raise TypeError(f"fusee.compile takes a module, its class or a function, not a {type(target).__name__}.")
    if isinstance(target, types.FunctionType) and list(inspect.signature(target).parameters)[:1] == ["self"]:
        return _compile_method(target, dynamic_dims, options)
    traced = CompiledFunction(target, DynamicDims(target, dynamic_dims), options)
    traced.unchecked_patterns = options.keep_exact
    return functools.update_wrapper(traced, target, updated=())


def _compile_class(kind: type, dynamic_dims: Any, options: Options) -> type:
    if not issubclass(kind, torch.nn.Module) or kind.forward is torch.nn.Module.forward:
        raise TypeError(f"fusee.compile takes the class of a module with a `forward`, which {kind.__name__} is not.")
    kind.forward = _compile_method(kind.forward, dynamic_dims, options)  # type: ignore[method-assign]
    return kind


def _compile_method(method: Callable[..., Any], dynamic_dims: Any, options: Options) -> Callable[..., Any]:
    """Each instance gets traces of its own."""
    dims = DynamicDims(method, dynamic_dims, skipped=1)

    def traced_for(instance: Any) -> CompiledFunction:
        kept = Kept.by(instance)
        if method not in kept:
            own = options.for_another_model().naming_weights_of(instance)
            kept.setdefault(method, CompiledFunction(types.MethodType(method, instance), dims, own))
        return kept[method]

    @functools.wraps(method)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method(self, *args, **kwargs) if torch.compiler.is_compiling() else traced_for(self)(*args, **kwargs)

    forward.traced_for = traced_for  # type: ignore[attr-defined]
    return forward


def traced_in(compiled: Any) -> CompiledFunction | None:
    function = getattr(compiled, "forward", compiled)
    if isinstance(function, types.MethodType) and hasattr(function, "traced_for"):
        return function.traced_for(function.__self__)
    return function if isinstance(function, CompiledFunction) else None
