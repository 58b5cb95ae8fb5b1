// The list of PyTorch's functions that a run calls, with their operands, by which a trace is compared with its witness.
// It is taken above the dispatcher, since PyTorch breaks operators up differently for real tensors and symbolic sizes.
//
// A finished one, a listing, is plain data for the cache. It is a tuple of:
// - the calls, each a list of tokens: a tensor is a tuple of its number, an integer is itself, a symbolic number is a
//   `Formula`, and all else is text;
// - for each result that was no new tensor, the number that it had already;
// - for each tensor that was neither an argument nor a result, where the model holds it.

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <unordered_map>

#include "trees.h"

namespace nb = nanobind;

namespace fusee {
namespace {

using Names = std::set<std::string_view>;

// clang-format off
/// A call's arguments, and the watch on its weights, cover what these ask about a tensor.
const Names queries{
    "dim", "ndim", "ndimension", "size", "shape", "stride", "numel", "nelement", "__len__", "element_size", "itemsize",
    "nbytes", "dtype", "device", "layout", "get_device", "requires_grad", "is_contiguous", "is_same_size",
    "is_floating_point", "is_complex", "is_signed", "is_neg", "is_conj", "is_nested", "is_quantized", "is_sparse",
    "is_meta", "is_sparse_csr", "is_mkldnn", "is_cpu", "is_cuda", "is_xpu", "is_mps", "is_xla", "is_mtia", "is_maia",
    "__hash__", "result_type", "dim_order", "is_leaf", "names", "has_names", "__dir__"};
/// On a fake these give a symbol or fail, unless it is a constant.
const Names reading_values{
    "item", "tolist", "__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__", "is_nonzero",
    "equal", "allclose", "__format__"};
/// A fake would answer these, but not as the real tensor does at each call.
const Names untraceable{"grad", "data.__set__", "numpy", "__array__", "__dlpack__", "__deepcopy__", "requires_grad_"};
/// Frames of these lie between a caller and the mode.
const Names forwarding{"torch.overrides", "torch.distributed.distributed_c10d", "torch.distributed.c10d_logger"};
// clang-format on

bool starts_with(nb::handle text, nb::handle prefixes) { return is_true(text.attr("startswith")(prefixes)); }

nb::str name_of(nb::handle function) {
  const nb::object own = nb::getattr(function, "__name__", nb::none());
  const nb::str name(is_true(own) ? nb::handle(own) : function);
  if (!is_text(name, "__get__") && !is_text(name, "__set__")) return name;
  const nb::object owner = function.attr("__self__");
  const nb::object property = nb::getattr(owner, "fget", owner).attr("__name__");
  return nb::str(is_text(name, "__get__") ? property : text_of("%S.__set__", property));
}

class Transcript {
 public:
  /// If the arguments are fakes, `originals` are the real ones, which count as the same.
  Transcript(nb::handle arguments, nb::handle originals) {
    for (const nb::handle group : {originals, arguments}) {
      count_ = 0;
      for (const nb::handle argument : tensors_in(group)) add_number(argument);
    }
  }

  /// For a function mode, whose own frame has to be the one that calls this.
  nb::object call(nb::handle function, nb::handle args, const nb::dict& kwargs, nb::handle run) {
    const nb::str name = name_of(function);
    if (is_unlisted(name) || !is_for_model()) return run();
    nb::list tokens;
    tokens.append(name);
    for (const nb::handle operand : args) add(tokens, operand);
    for (const auto [keyword, operand] : kwargs) {
      tokens.append(keyword);
      add(tokens, operand);
    }
    nb::object result;
    try {
      result = run();
    } catch (nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      has_raised = true;
      tokens.append("raises");
      calls_.append(tokens);
      throw;
    }
    const nb::list tensors = tensors_in(result);
    // Formatting a tensor that is no scalar shows more than its values.
    const bool is_value =
        reading_values.contains(name.c_str()) && (!is_text(name, "__format__") || !is_true(args[0].attr("dim")()));
    const bool is_about_tensor =
        std::any_of(tokens.begin(), tokens.end(), [](nb::handle x) { return PyTuple_Check(x.ptr()); });
    const bool is_explained =
        tensors.size() > 0 || is_value || !is_about_tensor || gives_no_data(function, name, result);
    if (!is_explained || untraceable.contains(name.c_str()) || is_in(name, names_.attr("UNTRACEABLE_ATTRIBUTES")))
      refuse(text_of("it uses a tensor's %S, which no trace can follow", name));
    if (is_value) add(tokens, result);
    add_results(tokens, tensors);
    calls_.append(tokens);
    return result;
  }

  /// Gives the listing. `paths` are a snapshot's, and `formula` spells a symbolic number.
  nb::tuple finish(const Outcome& outcome, const nb::dict& paths, nb::handle formula) {
    nb::list tokens;
    tokens.append("return");
    tokens.append(nb::repr(outcome.changed));
    size_t leaves = 0;
    for (const nb::handle pair : walk(outcome.tree)) {
      const Tree node(pair[1]);
      if (node.kind == Tree::Kind::constant) {
        add(tokens, node.facts);
      } else if (node.kind == Tree::Kind::tensor || node.kind == Tree::Kind::number) {
        add(tokens, outcome.leaves[leaves++]);
      } else {
        tokens.append(text_of("%S %S %S", node.type.attr("__qualname__"), nb::int_(node.children.size()), node.facts));
      }
    }
    calls_.append(tokens);
    for (const nb::handle call : calls_)
      for (size_t i = 0; i < nb::len(call); ++i)
        if (const nb::object token = call[i]; derives_from(token.type(), symbolic_)) call[i] = formula(token);
    nb::dict origins;
    for (const auto& [number, tensor] : others_)
      if (paths.contains(id_of(tensor))) origins[nb::int_(number)] = paths[id_of(tensor)];
    return nb::make_tuple(calls_, aliases_, origins);
  }

  /// Why no trace can stand for the run, or None.
  nb::object refusal = nb::none();
  bool has_raised = false;

 private:
  /// A strong reference would keep each activation until the run ends.
  struct Numbered {
    nb::weakref tensor;
    int number = 0;
  };

  void refuse(nb::object reason) {
    if (refusal.is_none()) refusal = std::move(reason);
  }

  /// Only a trace calls `sym_float` and its like, and a fake's `tolist` never reaches the mode.
  bool is_unlisted(const nb::str& name) const {
    const std::string_view text = name.c_str();
    return queries.contains(text) || text.starts_with("sym_") || text == "tolist" || is_in(name, private_queries_);
  }

  /// PyTorch's own machinery, such as DTensor's, makes other calls while it is traced.
  bool is_for_model() const {
    nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    nb::str module;
    do {
      frame = frame.attr("f_back");
      module = nb::str(item_or(frame.attr("f_globals"), nb::str("__name__"), Py_None));
    } while (forwarding.contains(module.c_str()) || is_in(module, private_forwarding_));
    return !is_true(is_trusted_(module)) || std::string_view(module.c_str()).starts_with("numpy");
  }

  /// Any other function that gives nothing, such as `backward`, is there for an effect that no operator shows.
  bool gives_no_data(nb::handle function, const nb::str& name, nb::handle result) const {
    if (is_text(name, "type") || is_text(name, "__iter__") || result.is(Py_NotImplemented)) return true;
    if (PyTuple_Check(result.ptr()) || PyList_Check(result.ptr())) return nb::len(result) == 0;
    const nb::str module(nb::getattr(function, "__module__", nb::none()));
    return result.is_none() &&
           (starts_with(module, nb::make_tuple(names_.attr("OPS_MODULE"), "torch.distributed")) ||
            is_text(name, "__setitem__") || starts_with(name, names_.attr("OPERATORS_WITHOUT_RESULTS")));
  }

  /// -1 if it has none.
  int number_of(nb::handle tensor) const {
    const auto found = numbers_.find(tensor.ptr());
    return found != numbers_.end() && found->second.tensor().is(tensor) ? found->second.number : -1;
  }

  int add_number(nb::handle tensor) {
    numbers_.insert_or_assign(tensor.ptr(), Numbered{nb::weakref(tensor), count_});
    return count_++;
  }

  void add(nb::list& tokens, nb::handle operand) {
    PyObject* object = operand.ptr();
    const nb::handle type = operand.type();
    if (PyLong_CheckExact(object) || derives_from(type, symbolic_)) {
      tokens.append(operand);
    } else if (derives_from(type, tensor_)) {
      int number = number_of(operand);
      if (number < 0) others_.emplace(number = add_number(operand), nb::borrow(operand));
      tokens.append(nb::make_tuple(number));
    } else if (PySlice_Check(object)) {
      tokens.append("slice");
      add(tokens, nb::make_tuple(operand.attr("start"), operand.attr("stop"), operand.attr("step")));
    } else if (PyList_Check(object) || PyTuple_Check(object)) {
      tokens.append("[");
      for (const nb::handle item : operand) add(tokens, item);
      tokens.append("]");
    } else if (derives_from(type, values_)) {
      tokens.append(nb::repr(operand));
    } else if (type.is(imported("torch", "Generator"))) {
      refuse(nb::str("it draws from a torch.Generator"));
    } else if (nb::hasattr(operand, "tobytes")) {
      tokens.append(imported("fusee._direct.contents", "digest")(operand.attr("tobytes")()));
    } else {
      tokens.append(type.attr("__qualname__"));
    }
  }

  void add_results(nb::list& tokens, const nb::list& tensors) {
    for (const nb::handle tensor : tensors) {
      const int known = number_of(tensor);
      known < 0 ? void(add_number(tensor)) : void(aliases_[nb::int_(count_++)] = known);
      tokens.append("gives");
      tokens.extend(describe_result_(tensor));
    }
  }

  const nb::module_ names_ = nb::module_::import_("fusee._core.internals.names");
  const nb::object private_queries_ = names_.attr("TENSOR_QUERIES"),
                   private_forwarding_ = names_.attr("FORWARDING_MODULES"), tensor_ = imported("torch", "Tensor"),
                   symbolic_ = imported("torch.types", "py_sym_types"),
                   values_ = imported("fusee._direct.trees", "VALUES"),
                   is_trusted_ = imported("fusee._direct.purity", "is_trusted"),
                   describe_result_ = imported("fusee._direct.contents", "describe_result");
  nb::list calls_;
  nb::dict aliases_;
  std::unordered_map<PyObject*, Numbered> numbers_;
  int count_ = 0;
  std::map<int, nb::object> others_;
};

/// Compares a trace's listing, at some values of its sizes, with a real run's.
class Comparison {
 public:
  Comparison(nb::tuple traced, nb::tuple real, nb::handle sizes)
      : traced_(std::move(traced)), real_(std::move(real)), sizes_(sizes) {
    // Whether an operator such as `contiguous` gives its operand back depends on the sizes.
    for (const nb::tuple& listing : {traced_, real_})
      for (const auto [result, operand] : nb::dict(listing[aliases])) {
        const int a = root_of(result), b = root_of(operand);
        if (a != b) roots_[std::max(a, b)] = std::min(a, b);
      }
  }

  /// Text, or None.
  nb::object first_mismatch() const {
    const nb::list ours(traced_[calls]), theirs(real_[calls]);
    // Each ends in its return, so lists of different lengths differ before one runs out.
    for (size_t number = 0; number < std::min(ours.size(), theirs.size()); ++number) {
      const nb::list a(ours[number]), b(theirs[number]);
      size_t same = 0;
      while (same < std::min(a.size(), b.size()) && agree(a[same], b[same])) ++same;
      if (same == std::max(a.size(), b.size())) continue;
      return text_of("call %S is `%S` in the trace, but `%S` in eager", nb::int_(number), spelled(a), spelled(b));
    }
    if (nb::object(traced_[origins]).equal(real_[origins])) return nb::none();
    return nb::str("the trace reads other weights than eager does");
  }

 private:
  /// The fields of a listing.
  static constexpr size_t calls = 0, aliases = 1, origins = 2;

  int root_of(nb::handle number) const {
    int root = nb::cast<int>(number);
    while (roots_.contains(root)) root = roots_.at(root);
    return root;
  }

  bool agree(nb::handle ours, nb::handle theirs) const {
    const bool is_tensor = PyTuple_Check(theirs.ptr());
    if (PyTuple_Check(ours.ptr())) return is_tensor && root_of(ours[0]) == root_of(theirs[0]);
    if (!ours.type().is(from_data_.type())) return ours.equal(theirs);
    if (ours.equal(from_data_)) return !is_tensor;
    const nb::object value = ours.attr("of")(sizes_);
    if (PyLong_CheckExact(value.ptr())) return value.equal(theirs);
    if (!PyFloat_CheckExact(value.ptr()) || !PyUnicode_Check(theirs.ptr())) return nb::repr(value).equal(theirs);
    // SymPy may reorder the arithmetic.
    const char* text = nb::borrow<nb::str>(theirs).c_str();
    char* end = nullptr;
    const double real = PyOS_string_to_double(text, &end, nullptr), traced = nb::cast<double>(value);
    PyErr_Clear();
    return end != text && *end == '\0' && std::isfinite(real) && std::abs(real - traced) <= 1e-14 * std::abs(real);
  }

  nb::object spelled(const nb::list& call) const {
    constexpr size_t most_words = 24;
    nb::list words;
    for (size_t i = 0; i < std::min(call.size(), most_words); ++i) {
      const nb::object token = call[i];
      const nb::object value = token.type().is(from_data_.type()) ? token.attr("of")(sizes_) : token;
      words.append(PyTuple_Check(token.ptr()) ? text_of("%%%S", token[0]) : text_of("%S", value));
    }
    return nb::str(" ").attr("join")(words);
  }

  const nb::tuple traced_, real_;
  const nb::handle sizes_;
  const nb::object from_data_ = imported("fusee._direct.formula", "FROM_DATA");
  std::unordered_map<int, int> roots_;
};

}  // namespace

void bind_transcript(nb::module_& module) {
  module.def("reads_values", [](std::string_view function) { return reading_values.contains(function); });
  module.def("first_mismatch", [](nb::tuple traced, nb::tuple real, nb::handle sizes) {
    return Comparison(std::move(traced), std::move(real), sizes).first_mismatch();
  });
  nb::class_<Transcript>(module, "Transcript")
      .def(nb::init<nb::handle, nb::handle>(), nb::arg(), nb::arg("originals") = nb::tuple())
      .def("call", &Transcript::call)
      .def("finish", &Transcript::finish, nb::arg(), nb::arg(), nb::arg("formula") = nb::none())
      .def_rw("refusal", &Transcript::refusal)
      .def_ro("has_raised", &Transcript::has_raised);
}

}  // namespace fusee
