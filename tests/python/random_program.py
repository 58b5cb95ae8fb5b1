"""Seeded random programs, as Python source: operators, shapes, strides, views, mutations and dtypes.

Rounding must never decide a comparison with eager, so each value is of one of two kinds:

- Whole: small whole numbers in any dtype. Their sums and products are exact in any order, so they may be compared,
  cast and used as indices.
- Real: positive floats. They meet only continuous operators and never cancel, so their relative error stays small,
  while their bits do depend on the order of a sum.
"""

import copy
import random

import torch
from agreement import largest

HEADER = "import torch\nimport torch.nn.functional as F\n"
SIZES = [1, 2, 3, 4, 5, 7, 8, 16, 17, 33]
LONG_SIZES = [64, 130, 197, 300]
DTYPES = ["float32"] * 6 + "float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()
MOST_ELEMENTS = 150_000
LARGEST_WHOLE = 100  # Exact in every dtype, int8 and bfloat16 included.
LARGEST_REAL = 1e6

# In a template, {a} is a value, and {d} and {e} are dimensions of it. `Statement.field` explains the rest.
VIEWS = [
    "{a}.transpose({d}, {e})",
    "{a}.permute({order})",
    "{a}[{slices}]",
    "{a}[{slices}]",
    "{a}.select({d}, {position})",
    "{a}.unsqueeze({d})",
    "{a}.squeeze({d})",
    "{a}.reshape({regrouped})",
    "{a}.flatten({d})",
    "{a}.unsqueeze({d}).expand({expanded})",
    "{a}.diagonal({small}, {d}, {e})",
    "{a}.unfold({d}, {count}, {step})",
    "{a}.chunk({count}, {d})[-1]",
]
MOVES = [
    "{a}.contiguous()",
    "{a}.clone()",
    "{a}.flip({d})",
    "{a}.roll({small}, {d})",
    "{a}.tril({small})",
    "torch.cat([{a}, {same}], {d})",
    "torch.stack([{same}, {a}], {d})",
    "F.pad({a}, ({count}, {small}))",
    "{a}.index_select({d}, {indices})",
    "{a}.gather({d}, {whole}.long().remainder({size}))",
    "{a}.index_copy({d}, {distinct}, {same}.narrow({d}, 0, {distinct_count}))",
    "{a}.select_scatter({same}.select({d}, 0), {d}, {position})",
]
ARITHMETIC = [
    "{a} + {b}",
    "{a} * {b}",
    "{a} * {count} + {b}",
    "torch.maximum({a}, {b})",
    "torch.where({whole} > 0, {a}, {b})",
    "{a}.sum({d}, keepdim={flag})",
    "{a}.sum()",
    "{a}.amax({d}, keepdim={flag})",
    "{a}.narrow({d}, 0, min({size}, 300)).cumsum({d})",
    "{a}.float() @ {matrix}",
    "{a}.float() @ {same}.float().transpose(-1, -2)",
    "F.linear({a}.float(), {matrix}.t()).relu()",
    "F.conv2d({a}.float(), {filters}, stride={step}, padding=1)",
    "F.max_pool2d({a}.float(), 3, {step}, 1)",
]
WHOLE_ARITHMETIC = [
    "{a} - {b}",
    "-{a}",
    "{a}.abs()",
    "{a}.clamp({bound}, 5)",
    "{a} < {b}",
    "{a} == {b}",
    "{a} // {count}",
    "{a} % ({b}.long().abs() + 1)",
    "{a}.long() ^ {b}.int()",
    "{a}.masked_fill({b} > 0, {count})",
    "{a}.long().to(torch.{dtype})",
    "{a}.float()",
    "{a}.argmax({d})",
    "{a}.min({d}).indices",
    "{a}.any({d})",
    "{a} + torch.arange({a}.shape[-1])",
    "{a}.scatter_add({d}, {whole}.long().remainder({size}), {same}.to({a}.dtype)).long()",
]
REAL_ARITHMETIC = ["{a}.sqrt()", "{a}.tanh()", "{a} / ({b} + 1)", "{a}.mean({d})", "F.gelu({a})", "{a}.log1p()"]
WHOLE_TO_REAL = [
    "{bounded}.exp()",
    "{bounded}.sigmoid()",
    "{bounded}.softmax({d})",
    "{bounded}.var({d}, correction=0) + 1",
    "F.layer_norm({bounded}, {a}.shape[-1:], eps=1.0).sigmoid()",
    "F.scaled_dot_product_attention({bounded} / 8, {bounded} / 2, {bounded}.exp(), is_causal={flag})",
]
MUTATIONS = [
    "{a}.add_({source})",
    "{a}.mul_({count})",
    "{a}.copy_({source})",
    "{a}[{slices}] = {count}",
    "{a}.select({d}, {position}).add_(1)",
    "{a}.masked_fill_({whole} > 1, {count})",
    "{a}.index_copy_({d}, {distinct}, {same}.narrow({d}, 0, {distinct_count}).clone())",
]


def is_real(name):
    return name.startswith("r")


def overlaps_itself(tensor):
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return torch.arange(extent).as_strided(tensor.shape, tensor.stride()).unique().numel() < tensor.numel()


def shares_storage(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


class NewInputs(dict):
    """The expressions, by name, of inputs that the program gains if a statement is kept."""

    def __init__(self, program):
        self.rng, self.first = program.rng, len(program.inputs)

    def seed(self):
        return f"generator=torch.manual_seed({self.rng.randrange(1000)})"

    def add(self, expression, real=False):
        name = f"{'r' if real else 'w'}{self.first + len(self)}_in"
        self[name] = expression
        return name

    def tensor(self, shape, real, dtype=None):
        """Its dimensions may lie in any order, with gaps and an offset."""
        rng, rank = self.rng, len(shape)
        order = rng.sample(range(rank), rank) if rng.random() < 0.4 else list(range(rank))
        stored, view = [shape[d] for d in order], ""
        if rank and rng.random() < 0.3:
            step = rng.randint(1, 2)
            stored[-1], view = stored[-1] * step + 1, f"[..., 1::{step}]"
        if order != sorted(order):
            view += f".permute({[order.index(d) for d in range(rank)]})"
        if real:
            return self.add(f"torch.rand({stored}, {self.seed()}).add(0.1){view}", real)
        dtype = dtype or rng.choice(DTYPES)
        low, high = {"bool": (0, 2), "uint8": (0, 5)}.get(dtype, (-4, 5))
        return self.add(f"torch.randint({low}, {high}, {stored}, {self.seed()}).to(torch.{dtype}){view}")


class Statement(dict):
    """The fields of one template, each drawn when first named."""

    def __init__(self, program, operand):
        self.program, self.rng, self.inputs = program, program.rng, NewInputs(program)
        self.tensor, self.real = program.values[operand], is_real(operand)
        self.shape = list(self.tensor.shape)
        d, e = (self.rng.randrange(len(self.shape) or 1) for _ in range(2))
        size = self.shape[d] if self.shape else 1
        super().__init__(a=operand, d=d, e=e, size=size, distinct_count=(size + 1) // 2)

    def __missing__(self, name):
        self[name] = self.field(name)
        return self[name]

    def field(self, name):
        rng, shape, d, size = self.rng, self.shape, self["d"], self["size"]
        return {
            "small": lambda: rng.randint(-2, 2),
            # PyTorch 2.11 wraps a negative one around for uint8.
            "bound": lambda: max(rng.randint(-2, 2), 0 if torch.__version__ < "2.12" else -2),
            "count": lambda: rng.randint(1, 3),
            "step": lambda: rng.randint(1, 2),
            "flag": lambda: rng.random() < 0.5,
            "dtype": lambda: rng.choice(DTYPES),
            "position": lambda: rng.randrange(-size, size),
            "order": lambda: rng.sample(range(len(shape)), len(shape)),
            "regrouped": lambda: rng.sample(shape, len(shape)),
            "expanded": lambda: [*shape[:d], 3, *shape[d:]],
            "slices": lambda: ", ".join(rng.choice([":", ":", "1:", ":-1", "::2", "1::3"]) for _ in shape) or "...",
            "bounded": lambda: f"{self['a']}.float().clamp(-4, 4)",
            "same": lambda: self.value(shape, self.real),
            "whole": lambda: self.value(shape, real=False),
            "b": self.broadcast_operand,
            "source": self.source_of_a_write,
            "matrix": lambda: self.inputs.tensor([*shape[-1:], rng.choice(SIZES + LONG_SIZES)], self.real, "float32"),
            "filters": lambda: self.inputs.tensor([rng.choice(SIZES), *shape[-3:-2], 3, 3], self.real, "float32"),
            "indices": lambda: self.inputs.add(f"torch.randint({size}, [{rng.choice(SIZES)}], {self.inputs.seed()})"),
            "distinct": lambda: self.inputs.add(
                f"torch.randperm({size}, {self.inputs.seed()})[:{self['distinct_count']}]"
            ),
        }[name]()

    def value(self, shape, real):
        """A value of this shape and kind, most often one that the program already has."""
        names = [name for name in self.program.of_kind(real) if list(self.program.values[name].shape) == shape]
        return self.rng.choice(names) if names and self.rng.random() < 0.7 else self.inputs.tensor(shape, real)

    def broadcast_operand(self):
        shape = [size if self.rng.random() < 0.8 else 1 for size in self.shape]
        return self.value(shape[self.rng.random() < 0.2 :], self.real)

    def source_of_a_write(self):
        # Eager's own result depends on its loop order if a write's source overlaps its target.
        name = self["b"]
        known = self.program.values.get(name)
        return f"{name}.clone()" if known is not None and shares_storage(known, self.tensor) else name


class Program:
    """Grows a statement at a time. Each is tried in eager, and dropped if it raises or leaves its kind's range."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.inputs, self.lines, self.values, self.unread = {}, [], {}, set()

    def of_kind(self, real):
        return [name for name in self.values if is_real(name) == real]

    def add_input(self, real):
        shape = [self.rng.choice(SIZES) for _ in range(self.rng.randint(1, 4))]
        if self.rng.random() < 0.5:
            shape[self.rng.randrange(len(shape))] = self.rng.choice(LONG_SIZES)
        if torch.Size(shape).numel() <= MOST_ELEMENTS:
            inputs = NewInputs(self)
            inputs.tensor(shape, real)
            self.attempt(inputs, None)

    def add_statement(self):
        rng, names = self.rng, list(self.values)
        operand = rng.choice(names[-4:] if rng.random() < 0.6 else names)
        real = is_real(operand)
        own = [REAL_ARITHMETIC] if real else [WHOLE_ARITHMETIC, WHOLE_TO_REAL]
        family = rng.choice([VIEWS, VIEWS, MOVES, ARITHMETIC, ARITHMETIC, MUTATIONS, *own])
        if family is MUTATIONS and overlaps_itself(self.values[operand]):
            return
        statement = Statement(self, operand)
        text = rng.choice(family).format_map(statement)
        if family is MUTATIONS:
            self.attempt(statement.inputs, text)
            return
        real = real or family is WHOLE_TO_REAL
        name = f"{'r' if real else 'w'}{len(self.lines)}"
        spellings = [text] if real else [text, f"({text}) % 13"]
        if any(self.attempt(statement.inputs, f"{name} = {spelling}") for spelling in spellings):
            self.unread.discard(operand)
            self.unread.add(name)

    def attempt(self, inputs, line):
        scope, values = {}, copy.deepcopy(self.values)
        exec(HEADER, scope)
        try:
            values |= {name: eval(expression, scope) for name, expression in inputs.items()}
            exec(line or "", scope, values)
        except (RuntimeError, IndexError, ValueError, TypeError):
            return False
        if not all(self.in_range(name, tensor) for name, tensor in values.items()):
            return False
        self.values = values
        self.inputs |= inputs
        self.lines += [line] if line else []
        return True

    @staticmethod
    def in_range(name, tensor):
        if not 0 < tensor.numel() <= MOST_ELEMENTS or tensor.dim() > 5 or not tensor.isfinite().all():
            return False
        return largest(tensor.double()) <= (LARGEST_REAL if is_real(name) else LARGEST_WHOLE)

    def source(self):
        results = [name for name in self.values if name in self.unread or self.rng.random() < 0.1]
        arguments = ", ".join(self.inputs)
        return "\n".join(
            [
                HEADER,
                *(f"{name} = {expression}" for name, expression in self.inputs.items()),
                f"arguments = [{arguments}]",
                f"\ndef program({arguments}):",
                *(f"    {line}" for line in self.lines),
                f"    return dict({', '.join(f'{name}={name}' for name in results)})",
            ]
        )


def random_program(seed, statements):
    """A script that defines `program` and `arguments`, and needs only PyTorch."""
    program = Program(seed)
    for count, real in enumerate([False, False, True], 1):
        while len(program.values) < count:
            program.add_input(real)
    while len(program.lines) < statements:
        program.add_statement()
    return program.source()
