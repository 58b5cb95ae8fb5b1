"""The kinds of Python object in which a model may keep a number, and models that are made of them at random."""

import array
import collections
import contextvars
import dataclasses
import enum
import functools
import io
import itertools
import os
import random
import sys
import threading
import types
import weakref

import numpy as np
import torch

_names = (f"holder_{number}" for number in itertools.count())


def _attribute(owner, name="value"):
    return lambda: owner.value, lambda value: setattr(owner, name, value)


def _item(container, key):
    return lambda: container[key], lambda value: container.__setitem__(key, value)


def _module():
    module = sys.modules[name] = types.ModuleType(name := next(_names))
    return module


def plain_object():
    return _attribute(type("Plain", (), {})())


def slots():
    return _attribute(type("Child", (type("Base", (), {"__slots__": ("value",)}),), {"__slots__": ()})())


def frozen_dataclass():
    held = dataclasses.make_dataclass("Frozen", ["value"], frozen=True, slots=True)(None)
    return lambda: held.value, lambda value: object.__setattr__(held, "value", value)


def class_attribute():
    base = type("Base", (), {})
    instance = type("Child", (base,), {})()
    return lambda: instance.value[0], lambda value: setattr(base, "value", (value,))


def computed_name():
    owner, number = type("Plain", (), {})(), 7
    return lambda: getattr(owner, f"field_{number}"), lambda value: setattr(owner, "field_7", value)


def computed_twice():
    owner, names = type("Outer", (), {})(), ["inner", "field"]
    owner.inner = type("Inner", (), {})()
    return lambda: getattr(getattr(owner, names[0]), names[1]), lambda value: setattr(owner.inner, "field", value)


def computed_behind_a_variable():
    variable, owner, name = contextvars.ContextVar("owner"), type("Hidden", (), {})(), "field"
    variable.set(owner)
    return lambda: getattr(variable.get(), name), lambda value: setattr(owner, name, value)


def keyword_default():
    read = lambda *, value: value
    return read, lambda value: setattr(read, "__kwdefaults__", {"value": value})


def instance_dict():
    owner = type("Plain", (), {})()
    return lambda: sum(vars(owner).values(), ())[0], lambda value: setattr(owner, "unnamed", (value,))


def module_attribute():
    return _attribute(_module())


def imported_inside():
    module, namespace = _module(), {"__name__": __name__}
    exec(f"def read():\n from {module.__name__} import value\n return value", namespace)
    return namespace["read"], lambda value: setattr(module, "value", value)


def global_variable():
    namespace = vars(_module())
    exec("def read(): return value", namespace)
    return namespace["read"], functools.partial(namespace.__setitem__, "value")


def closure():
    held = None

    def write(value):
        nonlocal held
        held = value

    return lambda: held, write


def default_argument():
    read = lambda value=None: value
    return read, lambda value: setattr(read, "__defaults__", (value,))


def function_attribute():
    return _attribute(lambda: None)


def patched_method():
    kind = type("Plain", (), {})
    instance = kind()
    return lambda: instance.get(), lambda value: setattr(kind, "get", lambda _: value)


def behind_a_decorator():
    owner = type("Plain", (), {"__call__": lambda self: self.value})()
    return torch.no_grad()(owner), lambda value: setattr(owner, "value", value)


def partial():
    function = functools.partial(lambda value: value, value=None)
    return function, functools.partial(function.keywords.__setitem__, "value")


def dictionary():
    return _item(collections.defaultdict(float), ("a", 1))


def chain_map():
    return _item(collections.ChainMap({}, {}), "value")


def deque():
    held = collections.deque(maxlen=2)
    return lambda: held[-1], held.append


def order_of_keys():
    held = collections.OrderedDict()

    def write(value):
        held.update({number: number for number in range(20)})
        held.move_to_end(value, last=False)

    return lambda: next(iter(held.values())), write


def thread_local():
    return _attribute(threading.local())


def context_variable():
    variable = contextvars.ContextVar("value")
    return lambda: variable.get(), variable.set


def weak_reference():
    owner = _module().owner = type("Plain", (), {})()
    reference = weakref.ref(owner)
    return lambda: reference().value, lambda value: setattr(owner, "value", value)


def tensor_attribute():
    return _attribute(torch.zeros(1))


def cached_function():
    held = [None]
    read = functools.cache(lambda: held[0])

    def write(value):
        held[0] = value
        read.cache_clear()

    return read, write


def a_set():
    held = set()
    return lambda: max(held), lambda value: (held.clear(), held.add(value))


def numpy_array():
    held = np.zeros(3)
    return lambda: float(held.sum()), functools.partial(held.__setitem__, 1)


def typed_array():
    return _item(array.array("d", [0]), 0)


def byte_array():
    return _item(bytearray(1), 0)


def environment():
    name = next(_names)
    return lambda: float(os.getenv(name)), lambda value: os.environ.update({name: str(value)})


def a_slice():
    held = [None]
    return lambda: held[0].stop, lambda value: held.__setitem__(0, slice(0, value))


def enumeration():
    kind, held = enum.Enum("Level", [f"level_{number}" for number in range(20)]), [None]
    return lambda: held[0].value, lambda value: held.__setitem__(0, kind(value))


def stream():
    held = io.StringIO()
    return lambda: len(held.getvalue()), lambda value: (held.seek(0), held.truncate(), held.write("x" * value))


def repeating_iterator():
    held = [None]
    return lambda: next(held[0]), lambda value: held.__setitem__(0, itertools.repeat(value))


def memory_view():
    return _item(memoryview(bytearray(1)), 0)


# Each gives a function that reads a value, and one that writes it. The first kinds hold anything, such as one another.
HOLDING_ANYTHING = [
    *(plain_object, slots, frozen_dataclass, class_attribute, computed_name, instance_dict, module_attribute),
    *(imported_inside, global_variable, closure, default_argument, function_attribute, patched_method, partial),
    *(behind_a_decorator, computed_twice, computed_behind_a_variable, keyword_default),
    *(dictionary, chain_map, deque, thread_local, context_variable, weak_reference, tensor_attribute, cached_function),
]
HOLDING_NUMBERS = [a_set, numpy_array, typed_array, byte_array, environment, a_slice, enumeration, order_of_keys]
OPAQUE = [stream, repeating_iterator, memory_view]


def nested(kinds):
    """Each holds the function that reads the next, and the last holds the number."""
    read, write = kinds[-1]()
    for kind in kinds[:-1]:
        outer, store = kind()
        store(read)
        read = functools.partial(lambda outer: outer()(), outer)
    return read, write


class Model(torch.nn.Module):
    """One number scales the result. The other is a limit, and so leaves no mark on a run at a small size."""

    def __init__(self, scale_kinds, limit_kinds):
        super().__init__()
        (self.scale, write_scale), (self.limit, write_limit) = nested(scale_kinds), nested(limit_kinds)
        self.writers = write_scale, write_limit

    def forward(self, x):
        return x * self.scale() + (1 if x.shape[0] > self.limit() else 0)


def random_model(seed):
    """The model, and whether all of its state can be watched."""
    choose = random.Random(seed)
    lasts = [choose.choice(OPAQUE if choose.random() < 0.1 else HOLDING_ANYTHING + HOLDING_NUMBERS * 2) for _ in "12"]
    chains = [[*choose.choices(HOLDING_ANYTHING, k=choose.randrange(3)), last] for last in lasts]
    return Model(*chains), not set(lasts) & set(OPAQUE)


def check(model, run, scale, limit):
    for write, value in zip(model.writers, (scale, limit), strict=True):
        write(value)
    for rows in (2, 2, 8, 2, 12):
        x = torch.arange(rows * 1.0)
        assert torch.equal(run(x), x * scale + (rows > limit)), (
            f"with {rows} rows, the scale {scale}, the limit {limit}"
        )
