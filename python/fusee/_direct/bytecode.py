"""What each line of a function mentions: globals, attributes and imports, read from its bytecode."""

import dis
import functools
import hashlib
import itertools
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

# A variable, and the attributes that are taken of it in a row: `torch.nn.functional.relu`.
Chain = tuple[str, ...]

_GETTING_ATTRIBUTE = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_NAMING_ATTRIBUTE = _GETTING_ATTRIBUTE | {"STORE_ATTR", "DELETE_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_NAMING_GLOBAL = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"})
_WITHOUT_MEANING = frozenset({"EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP"})
_TAKING_NAME = frozenset({"getattr", "hasattr", "setattr", "delattr"})
# These reach attributes whose names the bytecode does not show.
REFLECTIVE_BUILTINS = _TAKING_NAME | {"vars", "dir"}
_REFLECTIVE_ATTRIBUTES = frozenset(
    {"__dict__", "__getattribute__", "__getattr__", "__setattr__", "__delattr__", "__getstate__", "__reduce_ex__"}
    | {"__reduce__", "format", "format_map"}
)


@dataclass
class Line:
    globals: list[Chain] = field(default_factory=list)
    locals: list[Chain] = field(default_factory=list)
    # Those that it takes of a method's `self`, and those that it takes of anything else.
    own_attributes: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    # These start with the name of a module that the function imports, which begins with dots if it is relative.
    imports: list[Chain] = field(default_factory=list)
    # Whether it reaches attributes by names that it computes, and then the globals that it may be looking into.
    is_reflective: bool = False
    operands: list[Chain] = field(default_factory=list)
    # Whether it may do so again with what that gives, as in `getattr(getattr(x, a), b)` or `"{0.a.b}".format(x)`.
    reflects_twice: bool = False
    # For `variable = int(...)` and `variable = len(...)`: the variable, and the offsets that the call takes up.
    conversion: tuple[str, range] | None = None


def lines_of(code: types.CodeType) -> dict[int, Line]:
    """Code objects that differ only in their lines compare equal before Python 3.11."""
    return _lines_of(code, id(code))


@functools.lru_cache(maxsize=4096)
def _lines_of(code: types.CodeType, _: int) -> dict[int, Line]:
    numbers, steps = _instructions(code)
    imported = {variable: chain for at in range(len(steps)) for variable, chain in _imported_at(steps, at) if variable}
    is_method = code.co_varnames[: min(code.co_argcount, 1)] == ("self",) and not any(
        "STORE_" in step.opname and step.opname != "STORE_ATTR" and "self" in _variables(step) for step in steps
    )
    lines: dict[int, Line] = {number: Line() for number in numbers}
    # For the first operand of `getattr(operand, "name")` and its like, that name.
    constant_names: dict[int, str] = {}
    for at, step in enumerate(steps):
        line = lines[numbers[at]]
        if step.opname in _NAMING_GLOBAL or _is_local(step):
            *others, variable = _variables(step)
            chain = (variable, *_attributes_from(steps, at + 1), *filter(None, [constant_names.get(at)]))
            if _is_local(step):
                chains = [*((name,) for name in others), chain]
                line.locals += chains
                line.imports += [(*imported[first], *rest) for first, *rest in chains if first in imported]
            elif variable in _TAKING_NAME and (name := _constant_name(steps, at + 1)):
                constant_names[at + 1] = name
                is_own = is_method and _is_self(steps[at + 1]) and steps[at + 2].opname == "LOAD_CONST"
                _note_attribute(line, name, is_own)
            else:
                line.globals.append(chain)
                if variable in REFLECTIVE_BUILTINS:
                    line.is_reflective = True
                    line.reflects_twice |= steps[at + 1].argval in tuple(REFLECTIVE_BUILTINS)
        elif step.opname in _NAMING_ATTRIBUTE:
            _note_attribute(line, step.argval, is_method and _is_self(steps[at - 1]) and not step.is_jump_target)
        elif step.opname == "IMPORT_NAME":
            line.imports += [chain for variable, chain in _imported_at(steps, at) if not variable]
        elif step.opname == "MATCH_CLASS":
            line.is_reflective = True
    for number, group in itertools.groupby(zip(numbers, steps, strict=True), lambda pair: pair[0]):
        lines[number].conversion = lines[number].conversion or _conversion([step for _, step in group])
    # An expression may go on over several lines, so what a reflective one looks into may be named on any of them.
    for number, line in lines.items():
        if line.is_reflective:
            for other in set(numbers[numbers.index(number) : -1 - numbers[::-1].index(number)]) - {number}:
                line.locals += lines[other].locals
                line.operands += lines[other].globals
            line.operands += line.globals
    return lines


def _instructions(code: types.CodeType) -> tuple[list[int], list[dis.Instruction]]:
    """Each that has a meaning, and the number of its line."""
    starts = {offset: number for offset, number in dis.findlinestarts(code) if number is not None}
    numbers, steps, number = [], [], code.co_firstlineno
    for step in dis.get_instructions(code):
        number = starts.get(step.offset, number)
        # One that a jump leads to stays, since it parts a variable from the attribute that follows.
        if step.opname not in _WITHOUT_MEANING or step.is_jump_target:
            numbers.append(number)
            steps.append(step)
    return numbers, steps


def _note_attribute(line: Line, name: str, is_own: bool) -> None:
    (line.own_attributes if is_own else line.attributes).add(name)
    line.is_reflective |= name in _REFLECTIVE_ATTRIBUTES
    line.reflects_twice |= name.startswith("format") and name in _REFLECTIVE_ATTRIBUTES


def _is_self(step: dis.Instruction) -> bool:
    return _is_local(step) and _variables(step)[-1] == "self"


def _conversion(steps: Sequence[dis.Instruction]) -> tuple[str, range] | None:
    """With no other call or jump in the line, its last call is the builtin's."""
    names = [step.opname.removesuffix("_FUNCTION") for step in steps]
    if names[0] != "LOAD_GLOBAL" or steps[0].argval not in ("int", "len") or names[-2:] != ["CALL", "STORE_FAST"]:
        return None
    is_plain = not any(name.startswith("CALL") or "JUMP" in name for name in names[:-2])
    return (steps[-1].argval, range(steps[-3].offset + 1, steps[-1].offset)) if is_plain else None


def _imported_at(steps: Sequence[dis.Instruction], at: int) -> Iterator[tuple[str | None, Chain]]:
    """What an import gives, each with the local variable that takes it, or None if it goes somewhere else."""
    if steps[at].opname != "IMPORT_NAME":
        return
    level, names, module = steps[at - 2].argval, steps[at - 1].argval, steps[at].argval
    if names is None:
        takes_package = steps[at + 1].opname != "IMPORT_FROM"
        chains = [(module.partition(".")[0] if takes_package else module,)]
    else:
        chains = [("." * level + module, name) for name in names]
    stores = (step for step in steps[at:] if step.opname.startswith("STORE_"))
    for chain, store in zip(chains, stores, strict=False):
        yield store.argval if store.opname == "STORE_FAST" else None, chain


def _is_local(step: dis.Instruction) -> bool:
    return "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"


def _variables(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may load two."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _attributes_from(steps: Sequence[dis.Instruction], at: int) -> list[str]:
    end = at
    while end < len(steps) and steps[end].opname in _GETTING_ATTRIBUTE:
        end += 1
    return [step.argval for step in steps[at:end]]


def _after_operand(steps: Sequence[dis.Instruction], at: int) -> int | None:
    """Where a chain, a constant or an empty container that begins at `at` ends."""
    step = steps[at]
    is_variable = (_is_local(step) or step.opname == "LOAD_GLOBAL") and len(_variables(step)) == 1
    is_constant = step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") or (step.opname.startswith("BUILD_") and not step.arg)
    return at + 1 + len(_attributes_from(steps, at + 1)) if is_variable or is_constant else None


def _constant_name(steps: Sequence[dis.Instruction], at: int) -> str | None:
    """The second of the arguments that begin at `at`, if they have the form `chain, "name"[, operand]`."""
    second = _after_operand(steps, at)
    if second is None or steps[second].opname != "LOAD_CONST" or not isinstance(steps[second].argval, str):
        return None
    third_ends = _after_operand(steps, second + 1)
    call, count = (steps[second + 1], 2) if third_ends is None else (steps[third_ends], 3)
    return steps[second].argval if call.opname in ("CALL", "CALL_FUNCTION") and call.arg == count else None


def has_except_clause(code: types.CodeType) -> bool:
    """Some `with` and `finally` blocks count too."""
    return dis.opmap["POP_EXCEPT"] in code.co_code[::2]


@functools.lru_cache(maxsize=8192)
def digest_of_code(code: types.CodeType) -> str:
    def text(constant: object) -> str:
        if isinstance(constant, types.CodeType):
            return digest_of_code(constant)
        return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)

    variables = code.co_varnames, code.co_argcount, code.co_kwonlyargcount, code.co_flags
    rest = repr((code.co_names, variables, [text(constant) for constant in code.co_consts]))
    return hashlib.sha256(code.co_code + rest.encode(errors="backslashreplace")).hexdigest()[:16]
