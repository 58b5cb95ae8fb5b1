#include "symbols.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

namespace fusee::python {
namespace {

nb::object expression_of(nb::handle number) { return number.attr("node").attr("expr"); }
nb::object free_symbols(nb::handle expression) { return nb::getattr(expression, "free_symbols", nb::tuple()); }
bool is_symbol(nb::handle expression) { return is_true(expression.attr("is_Symbol")); }

/// From one of Python's integers, or SymPy's.
int64_t to_integer(nb::handle integer) {
  int64_t value = 0;
  if (!nb::try_cast(nb::int_(integer), value)) fail<Unsupported>("the integer {} is too large", str_of(integer));
  return value;
}

std::optional<int64_t> constant_integer(nb::handle expression) {
  return is_true(expression.attr("is_Integer")) ? std::optional(to_integer(expression)) : std::nullopt;
}

/// Constants as Python's integers, which can be compared.
nb::list integers_in_python(Symbols& symbols, nb::handle numbers) {
  nb::list integers;
  for (const Sym& each : symbols.integers(numbers))
    integers.append(each.is_constant() ? nb::cast(each.constant()) : nb::cast(each));
  return integers;
}

void translate_needs_example(const std::exception_ptr& thrown, void* type) try {
  std::rethrow_exception(thrown);
} catch (const NeedsExample& need) {
  const nb::object error = nb::handle(static_cast<PyObject*>(type))();
  error.attr("addressed") = need.addressed;
  PyErr_SetObject(error.type().ptr(), error.ptr());
}

}  // namespace

void Symbols::bind_integer(size_t position, nb::handle number) {
  const nb::object symbol = expression_of(number), hint = example_of(number);
  if (!is_symbol(symbol) || known_.integers.contains(symbol) || hint.is_none()) return;
  const nb::object shape_env = number.attr("node").attr("shape_env");
  const int64_t example = to_integer(hint);
  const Sym size = recording_.add_size(constant_integer(shape_env.attr("var_to_range")[symbol].attr("lower")), example);
  known_.integers.insert_or_assign(symbol, size);
  known_.numbers.insert_or_assign(symbol, Number(size));
  sizes_.push_back({position, nb::borrow(number), symbol, size, example});
  folded_ = nb::cast<nb::set>(find_folded_(shape_env));
}

void Symbols::bind_float(size_t position, nb::handle number, const Tensor& tensor) {
  float_arguments_.emplace_back(position, nb::borrow(number));
  float_symbols_.add(expression_of(number));
  const TraceScope trace = recording_.trace();
  known_.numbers.insert_or_assign(expression_of(number), Number(tensor));
}

void Symbols::bind_number(nb::handle number, const Number& value) {
  for (const nb::object& symbol : unknown_in(number)) {
    if (is_a(number, torch().sym_bool)) {
      known_.numbers.emplace(symbol, Number(integer_of(value)));
    } else if (symbol.equal(expression_of(number))) {
      known_.numbers.emplace(symbol, value);
    }
  }
}

std::vector<nb::object> Symbols::unknown_in(nb::handle number) const {
  std::vector<nb::object> unknown;
  for (const nb::handle symbol : free_symbols(is_symbolic(number) ? expression_of(number) : nb::borrow(number)))
    if (!known_.numbers.contains(nb::borrow(symbol))) unknown.push_back(nb::borrow(symbol));
  return unknown;
}

std::vector<size_t> Symbols::size_positions() const {
  std::vector<size_t> positions;
  for (const SizeArgument& argument : sizes_) positions.push_back(argument.position);
  return positions;
}

std::optional<size_t> Symbols::find_size(nb::handle symbol) const {
  for (size_t i = 0; i < sizes_.size(); ++i)
    if (sizes_[i].symbol.equal(symbol)) return i;
  return std::nullopt;
}

std::optional<size_t> Symbols::number_of(nb::handle size) const {
  return is_a(size, torch().sym_int) ? find_size(expression_of(size)) : std::nullopt;
}

std::map<int, Sym> Symbols::replaced_sizes() {
  std::map<int, Sym> replaced;
  for (int i = 0; i < std::ssize(sizes_); ++i)
    if (!sizes_[i].symbol.equal(expression_of(sizes_[i].number))) replaced[i] = integer(sizes_[i].number);
  return replaced;
}

std::vector<std::pair<size_t, double>> Symbols::fixed_floats(nb::handle guards) const {
  if (float_arguments_.empty()) return {};
  const nb::object fixed = fixed_symbols_.attr("copy")(), equality = imported("sympy", "Eq");
  for (const nb::handle guard : guards)
    if (const nb::object condition = guard.attr("expr"); is_a(condition, equality))
      fixed.attr("update")(free_symbols(condition));
  std::vector<std::pair<size_t, double>> floats;
  for (const auto& [position, number] : float_arguments_)
    if (const nb::object now = expression_of(number); !is_symbol(now) || nb::borrow<nb::set>(fixed).contains(now))
      floats.emplace_back(position, nb::cast<double>(example_of(number)));
  return floats;
}

Number Symbols::number(nb::handle number) {
  return translate_exactly(is_symbolic(number) ? expression_of(number) : imported("sympy", "sympify")(number));
}

Sym Symbols::integer(nb::handle number) {
  if (!is_a(number, torch().sym_int)) return to_integer(number);
  const nb::object expression = expression_of(number);
  if (const auto known = known_.integers.find(expression); known != known_.integers.end()) return known->second;
  if (const std::optional<int64_t> constant = constant_integer(expression)) return *constant;
  try {
    const Sym translated = integer_of(translate_exactly(expression));
    return known_.integers[expression] = translated;
  } catch (const Unsupported&) {
    return to_integer(fix(number));
  }
}

Shape Symbols::integers(nb::handle numbers) {
  Shape all;
  for (const nb::handle number : numbers) all.push_back(integer(number));
  return all;
}

std::optional<Tensor> Symbols::real(nb::handle number) try {
  const nb::object expression = expression_of(number);
  if (is_true(expression.attr("is_number"))) return std::nullopt;
  const TraceScope trace = recording_.trace();
  Tensor tensor = tensor_of(translate(expression));
  tensor.is_wrapped_number = true;
  return tensor;
} catch (const Unsupported&) {
  return std::nullopt;
}

nb::object Symbols::fix(nb::handle number) {
  nb::object example = example_of(number);
  require<Unsupported>(!example.is_none(), "it needs a fixed number, but gets one that depends on data");
  fix_symbols(expression_of(number));
  return example;
}

void Symbols::assume(nb::handle condition) try {
  recording_.assume_at_most(0, margin_of(translate_exactly(condition)));
} catch (const Unsupported&) {
  fix_symbols(condition);
}

void Symbols::assume_ranges(nb::handle ranges) {
  for (const SizeArgument& argument : sizes_) {
    const nb::object range = ranges[argument.symbol];
    if (const auto lowest = constant_integer(range.attr("lower"))) recording_.assume_at_most(*lowest, argument.size);
    if (const auto highest = constant_integer(range.attr("upper"))) recording_.assume_at_most(argument.size, *highest);
  }
}

void Symbols::fix_symbols(nb::handle expression) {
  for (const nb::handle symbol : free_symbols(expression)) {
    if (float_symbols_.contains(symbol)) {
      fixed_symbols_.add(symbol);
      continue;
    }
    const std::optional<size_t> found = find_size(symbol);
    if (!found) throw NeedsExample();
    const SizeArgument& argument = sizes_[*found];
    recording_.assume_at_most(argument.size, argument.example);
    recording_.assume_at_most(argument.example, argument.size);
  }
}

/// For a size or a condition, which the last bit of a float can change.
Number Symbols::translate_exactly(nb::handle expression) {
  if (folded_.size() != 0 && is_true(expression.attr("has")(*folded_)))
    fail<Unsupported>("SymPy has reordered the floats in {}", str_of(expression));
  return translate(expression);
}

Number Symbols::translate(nb::handle expression) {
  if (const auto known = known_.numbers.find(nb::borrow(expression)); known != known_.numbers.end())
    return known->second;
  if (is_symbol(expression)) throw NeedsExample();
  if (const std::optional<int64_t> constant = constant_integer(expression)) return Sym(*constant);
  if (is_true(expression.attr("is_Number"))) return Number(static_cast<double>(nb::float_(expression)));

  std::string function = str_of(expression.type().attr("__name__"));
  const nb::object parts = expression.attr("args");
  std::vector<Number> operands;
  if (function == "BooleanTrue" || function == "BooleanFalse") {
    function = "eq";
    operands = {Sym(is_true(expression) ? 1 : 0), Sym(1)};
  } else if (function == "Piecewise") {
    const nb::object first = parts[0], others = parts[nb::slice(size_t{1}, nb::len(parts))];
    function = "sym_ite";
    operands = {translate(first.attr("cond")), translate(first.attr("expr")), translate(expression.type()(*others))};
  } else {
    for (const nb::handle part : parts) operands.push_back(translate(part));
  }
  const TraceScope trace = recording_.trace();
  return known_.numbers.emplace(nb::borrow(expression), calculate(function, operands)).first->second;
}

void bind_symbols(nb::module_& module) {
  PyObject* needs_example = PyErr_NewException("fusee._native.NeedsExample", PyExc_Exception, nullptr);
  module.attr("NeedsExample") = nb::handle(needs_example);
  nb::register_exception_translator(translate_needs_example, needs_example);

  const nb::class_<Symbols::Known> known_class(module, "KnownSymbols");
  nb::class_<Symbols>(module, "Symbols")
      .def(nb::init<Recording&, nb::callable>(), nb::keep_alive<1, 2>())
      .def("known", &Symbols::known, nb::rv_policy::copy)
      .def("forget_all_but", &Symbols::forget_all_but)
      .def("bind_integer", &Symbols::bind_integer)
      .def("bind_float", &Symbols::bind_float)
      .def("bind_number", &Symbols::bind_number)
      .def("is_unknown", &Symbols::is_unknown)
      .def_prop_ro("size_positions", &Symbols::size_positions)
      .def("number_of", &Symbols::number_of, nb::arg().none())
      .def("replaced_sizes", &Symbols::replaced_sizes)
      .def("number", &Symbols::number)
      .def("integers", integers_in_python)
      .def("assume", &Symbols::assume)
      .def("assume_ranges", &Symbols::assume_ranges);
}

}  // namespace fusee::python
