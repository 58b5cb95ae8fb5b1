#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/join.h"
#include "graph/cells.h"
#include "graph/graph.h"
#include "graph/spans.h"
#include "graph/weight_format.h"

namespace fusee {
namespace {

/// Two sizes that must be equal. Different expressions can be, by a guard, so the example's values decide.
bool agree(const Sym& a, const Sym& b) { return a.hint() == b.hint(); }

bool agree(std::span<const Sym> a, std::span<const Sym> b) {
  return std::ranges::equal(a, b, [](const Sym& x, const Sym& y) { return agree(x, y); });
}

std::span<const Sym> batch_of(const Type& type) { return std::span(type.sizes).first(type.rank() - 2); }

bool is_fold(const std::string& kind) { return kind == "sum" || kind == "prod" || kind == "max" || kind == "min"; }

class Inference {
 public:
  Inference(Prim op, const std::vector<Type>& operands, const Attributes& attributes)
      : traits_(traits_of(op)), in_(operands), attributes_(attributes) {}

  Type type() const {
    expect(traits_.operands < 0 ? !in_.empty() || traits_.op == Prim::call_out : std::ssize(in_) == traits_.operands,
           "has the wrong number of operands");
    const auto declared = traits_.attributes.empty() ? 0 : std::ranges::count(traits_.attributes, ',') + 1;
    expect(std::ssize(attributes_) == declared, "has the wrong number of attributes");
    check_domain();
    switch (traits_.family) {
      case Family::source:
        return source();
      case Family::elementwise:
        return elementwise();
      case Family::view:
        return view();
      case Family::assembly:
        return assembly();
      case Family::anchor:
        return anchor();
      case Family::control:
        return control();
      default:
        return storage();
    }
  }

 private:
  void expect(bool condition, std::string_view problem) const {
    if (!condition) fail("{}({}) {}", traits_.name, join(in_, &Type::str), problem);
  }

  template <class T>
  const T& get(size_t i) const {
    expect(std::holds_alternative<T>(attributes_[i]), "has an attribute of the wrong kind");
    return std::get<T>(attributes_[i]);
  }

  int checked_dim(const Sym& dim) const {
    expect(dim.is_constant() && dim.constant() >= 0 && dim.constant() < in_[0].rank(),
           "names a dimension that it lacks");
    return static_cast<int>(dim.constant());
  }

  Dims dims(size_t i) const {
    Dims result;
    for (const Sym& dim : get<Shape>(i)) result.push_back(checked_dim(dim));
    return result;
  }

  void check_domain() const {
    if (traits_.domain == Domain::any) return;
    const DType dtype = in_[0].dtype;
    // A matmul widens its factors by itself.
    const auto as_used = [&](DType stored) { return traits_.op == Prim::matmul ? compute_type(stored) : stored; };
    expect(std::ranges::all_of(in_, [&](const Type& type) { return as_used(type.dtype) == as_used(dtype); }),
           "mixes dtypes");
    expect(!is_half(as_used(dtype)), "must be widened first");
    require<Unsupported>(!is_fp8(as_used(dtype)) && !(is_wide_unsigned(dtype) && traits_.family == Family::anchor),
                         "there is no {} in {}", traits_.name, name_of(dtype));
    if (traits_.domain == Domain::floats) expect(is_float(dtype), "needs floating point");
    if (traits_.domain == Domain::bits) expect(!is_float(dtype), "needs integers or bools");
    if (traits_.domain == Domain::numbers) expect(dtype != DType::boolean, "needs numbers");
  }

  void expect_inside(const Sym& first, const Sym& count, const Sym& last, const Sym& size) const {
    const auto inside = [&](const Sym& position) { return position.hint() >= 0 && position.hint() < size.hint(); };
    expect(count.hint() == 0 || (count.hint() > 0 && inside(first) && inside(last)), "reaches outside its operand");
  }

  Type source() const {
    if (traits_.op == Prim::iota) return {DType::i64, {get<Sym>(0)}};
    Type type{get<DType>(0), get<Shape>(1)};
    if (traits_.op == Prim::input || traits_.op == Prim::result) {
      expect(get<Shape>(2).size() == type.sizes.size(), "needs a stride per dimension");
    } else if (traits_.op == Prim::constant) {
      expect(product(type.sizes) * byte_size(type.dtype) == std::ssize(get<std::string>(2)),
             "has the wrong number of bytes");
    } else if (!is_float(type.dtype) || !std::holds_alternative<double>(attributes_[2])) {
      get<Sym>(2);
    }
    return type;
  }

  Type elementwise() const {
    for (const Type& type : in_) expect(agree(type.sizes, in_[0].sizes), "mixes shapes");
    if (traits_.op == Prim::cast) return {get<DType>(0), in_[0].sizes};
    if (traits_.op == Prim::bitcast) {
      expect(byte_size(get<DType>(0)) == byte_size(in_[0].dtype) && get<DType>(0) != DType::boolean,
             "needs a dtype of the same size, other than bool");
      return {get<DType>(0), in_[0].sizes};
    }
    if (traits_.op == Prim::dequantize) {
      expect(in_.size() == 1 + 2 * weight_format(get<std::string>(0)).planes().size() && is_float(in_[0].dtype) &&
                 std::all_of(in_.begin() + 1, in_.end(), [](const Type& type) { return type.dtype == DType::i32; }),
             "needs scales, and words and shifts in i32 for each plane");
      return {get<DType>(1), in_[0].sizes};
    }
    if (traits_.op == Prim::check_index) expect(in_[0].dtype == DType::i64, "needs i64");
    if (traits_.op == Prim::where) {
      expect(in_[0].dtype == DType::boolean && in_[1].dtype == in_[2].dtype,
             "needs a bool and two values of one dtype");
      return {in_[1].dtype, in_[0].sizes};
    }
    return {traits_.domain == Domain::comparison ? DType::boolean : in_[0].dtype, in_[0].sizes};
  }

  Type view() const {
    Type type = in_[0];
    if (traits_.op == Prim::reshape) {
      expect(agree(product(get<Shape>(0)), product(type.sizes)), "changes the number of elements");
      type.sizes = get<Shape>(0);
    } else if (traits_.op == Prim::permute) {
      expect(std::ranges::is_permutation(dims(0), all_dims(type.rank())), "needs a permutation");
      type.sizes = pick(type.sizes, dims(0));
    } else if (traits_.op == Prim::expand) {
      expect(std::ranges::equal(type.sizes, get<Shape>(0),
                                [](const Sym& from, const Sym& to) { return from == 1 || agree(from, to); }),
             "can only repeat dimensions of size 1");
      type.sizes = get<Shape>(0);
    } else if (Sym& size = type.sizes[checked_dim(get<Sym>(0))]; traits_.op == Prim::slice) {
      expect_inside(get<Sym>(1), get<Sym>(2), get<Sym>(1) + (get<Sym>(2) - 1) * get<Sym>(3), size);
      size = get<Sym>(2);
    } else {
      expect_inside(0, get<Sym>(1) * get<Sym>(3), (get<Sym>(1) - 1) * get<Sym>(2) + (get<Sym>(3) - 1) * get<Sym>(4),
                    size);
      size = get<Sym>(1);
      type.sizes.push_back(get<Sym>(3));
    }
    return type;
  }

  /// The operands from `first` on are the indices: one per dimension of operand 0, all of one shape.
  const Shape& index_shape(size_t first) const {
    expect(in_.size() > first && in_.size() - first == in_[0].sizes.size(), "needs an index per dimension");
    for (const Type& index : std::span(in_).subspan(first))
      expect(index.dtype == DType::i64 && agree(index.sizes, in_[first].sizes), "needs i64 indices of one shape");
    return in_[first].sizes;
  }

  Type repack() const {
    Type type{get<DType>(0), in_[0].sizes};
    expect(type.rank() > 0 && type.dtype != DType::boolean, "needs rows, and a dtype other than bool");
    const Sym bytes = type.sizes.back() * byte_size(in_[0].dtype);
    expect(bytes.hint() % byte_size(type.dtype) == 0, "leaves bytes over");
    type.sizes.back() = bytes / byte_size(type.dtype);
    return type;
  }

  int checked_cell(size_t attribute) const {
    const int64_t cell = get<Sym>(attribute).constant();
    expect(cell > 0 && cell <= longest_cell && cell % WeightFormat::group == 0, "needs cells of whole groups");
    return static_cast<int>(cell);
  }

  Type cells() const {
    const bool quantizes = traits_.op == Prim::to_cells;
    expect(in_[0].rank() == 2 && compute_type(in_[0].dtype) == (quantizes ? DType::f32 : DType::i32),
           "needs floats or cells in rows");
    const Sym words = words_in_cells(quantizes ? in_[0].sizes[1] : get<Sym>(1), checked_cell(0));
    if (quantizes) return {DType::i32, {in_[0].sizes[0], words}};
    expect(words == in_[0].sizes[1], "has cells for other columns");
    return {DType::f32, {in_[0].sizes[0], get<Sym>(1)}};
  }

  Type assembly() const {
    if (traits_.op == Prim::to_cells || traits_.op == Prim::from_cells) return cells();
    if (traits_.op == Prim::repack) return repack();
    if (traits_.op == Prim::gather) return {in_[0].dtype, index_shape(1)};
    const int dim = checked_dim(get<Sym>(0));
    Sym total = 0;
    for (Type part : in_) {
      expect(part.dtype == in_[0].dtype && part.rank() == in_[0].rank(), "mixes dtypes or ranks");
      total = total + std::exchange(part.sizes[dim], in_[0].sizes[dim]);
      expect(agree(part.sizes, in_[0].sizes), "mixes shapes");
    }
    Type type = in_[0];
    if (traits_.op == Prim::concat) {
      type.sizes[dim] = total;
    } else {
      expect_inside(get<Sym>(1), in_[1].sizes[dim], get<Sym>(1) + (in_[1].sizes[dim] - 1) * get<Sym>(2),
                    type.sizes[dim]);
    }
    return type;
  }

  Type reduce() const {
    const auto& kind = get<std::string>(1);
    const bool finds_position = kind == "argmax" || kind == "argmin";
    expect(finds_position || kind == "mean" || is_fold(kind), "is of no known kind");
    Type type{finds_position ? DType::i64 : in_[0].dtype, in_[0].sizes};
    for (int dim : dims(0)) type.sizes[dim] = 1;
    return type;
  }

  void expect_matrices() const {
    for (const Type& type : in_)
      expect(type.rank() >= 2 && agree(batch_of(type), batch_of(in_[0])), "needs matrices of one batch shape");
  }

  void expect_spans() const {
    const Type& mask = in_[3];
    expect(mask.rank() >= 3 && in_[4] == Type{DType::i64, {mask.sizes[0], int{span_columns}}} && !get<bool>(1),
           "needs a span for each sequence, and its causal rule in the mask");
    for (const Type& type : std::span(in_).first(3))
      expect(type.rank() == mask.rank() && agree(batch_of(type).subspan(1), batch_of(mask).subspan(1)) &&
                 (type.sizes[0] == 1 || (&type == in_.data() && agree(type.sizes[0], mask.sizes[0]))),
             "needs packed matrices with the mask's heads");
  }

  Type fft() const {
    const int dim = checked_dim(get<Sym>(0));
    const Sym& length = get<Sym>(1);
    const std::string& kind = get<std::string>(3);
    expect(kind == "c2c" || kind == "r2c" || kind == "c2r", "is of no known kind");
    expect(kind == "r2c" || (in_.size() >= 2 && agree(in_[0].sizes, in_[1].sizes)), "needs two parts of one shape");
    expect(agree(in_[0].sizes[dim], kind == "c2r" ? length / 2 + 1 : length), "has a size that its operand lacks");
    Type type = in_[0];
    type.sizes[dim] = kind == "r2c" ? length / 2 + 1 : length;
    if (kind != "c2r") type.sizes.emplace_back(2);
    return type;
  }

  Type convolution() const {
    const Type& weight = in_[1];
    const size_t spatial = get<Shape>(0).size();
    expect(in_[0].sizes.size() == spatial + 2 && weight.rank() == in_[0].rank() && get<Shape>(1).size() == spatial,
           "mixes ranks");
    expect(agree(in_[0].sizes[1], weight.sizes[1] * get<Sym>(2)), "has the wrong number of channels");
    Type type = in_[0];
    type.sizes[1] = weight.sizes[0];
    for (size_t i = 0; i < spatial; ++i)
      type.sizes[i + 2] = (type.sizes[i + 2] - get<Shape>(1)[i] * (weight.sizes[i + 2] - 1) - 1) / get<Shape>(0)[i] + 1;
    return type;
  }

  Type grouped_matmul() const {
    expect(in_[0].rank() == 2 && in_[1].rank() == 3 && is_float(in_[0].dtype) && in_[1].dtype == in_[0].dtype &&
               in_[2].rank() == 1 && in_[2].dtype == DType::i64,
           "needs rows, matrices of their dtype, and a number for each row");
    expect(agree(in_[0].sizes[1], in_[1].sizes[1]) && agree(in_[0].sizes[0], in_[2].sizes[0]), "has sizes that differ");
    return {compute_type(in_[0].dtype), {in_[0].sizes[0], in_[1].sizes[2]}};
  }

  Type packed_matmul() const {
    const WeightFormat& format = weight_format(get<std::string>(0));
    const bool is_integer = format.is_integer();
    const bool is_exact = (format.name == "i8" || format.name == "u8") && get<Sym>(2) == 0;
    const bool rows_fit = is_exact ? in_[0].dtype == DType::i8 || in_[0].dtype == DType::u8
                                   : compute_type(in_[0].dtype) == (is_integer ? DType::i32 : DType::f32);
    const bool has_runs = in_.back().dtype == DType::i64;
    expect(in_.size() - (has_runs ? 2 : 0) == ((is_integer ? format.has_cell_scales() : format.has_scales()) ? 3 : 2) &&
               in_[0].rank() == 2 && in_[1].rank() == 3 && rows_fit && in_[1].dtype == DType::i32,
           "needs a matrix or its cells, words, and the scales that their format has");
    const Shape& words = in_[1].sizes;
    const Sym depth = is_integer && !is_exact ? values_in_cells(in_[0].sizes[1], checked_cell(2)) : in_[0].sizes[1];
    const Sym panels = ceil_div(get<Sym>(1), words[2]);
    expect(words[1] == ceil_div(depth, WeightFormat::group) * format.bits &&
               (has_runs ? words[0] % panels == 0 : words[0] == panels),
           "has words for another matrix");
    return {is_exact ? DType::i32 : DType::f32, {in_[0].sizes[0], get<Sym>(1)}};
  }

  Type winograd() const {
    expect(in_[0].rank() == 4 && in_[0].dtype == DType::f32 && in_[1].rank() == 3 && in_[1].dtype == DType::i32,
           "needs images in f32, and words");
    const Sym& side = get<Sym>(0);
    const Shape& image = in_[0].sizes;
    const Shape& words = in_[1].sizes;
    expect(side == 2 || side == 4, "has tiles of 2 or 4 pixels a side");
    expect(words[1] == (side + 2) * (side + 2) * round_up(image[1], WeightFormat::group) &&
               words[0] == ceil_div(get<Sym>(1), words[2]),
           "has words for other filters");
    return {DType::f32, {image[0], get<Sym>(1), image[2] - 2, image[3] - 2}};
  }

  Type anchor() const {
    Type type = in_[0];
    const int last = type.rank() - 1;
    switch (traits_.op) {
      case Prim::scatter:
      case Prim::scatter_reduce:
        expect(agree(index_shape(2), in_[1].sizes) && in_[1].dtype == type.dtype, "needs a value for each index");
        expect(traits_.op == Prim::scatter || (is_fold(get<std::string>(0)) && get<std::string>(0) != "sum"),
               "is of no known kind");
        return type;
      case Prim::reduce:
        return reduce();
      case Prim::argsort:
      case Prim::top_k:
        expect(dims(0).size() == 1, "sorts along one dimension");
        if (traits_.op == Prim::top_k) type.sizes[dims(0)[0]] = get<Sym>(2);
        return {DType::i64, type.sizes};
      case Prim::segment_reduce:
        expect(type.rank() == 2 && in_[1].rank() == 1 && in_[1].dtype == DType::i64, "needs a matrix and i64 bounds");
        expect(is_fold(get<std::string>(0)), "is of no known kind");
        return {type.dtype, {in_[1].sizes[0] - 1, type.sizes[1]}};
      case Prim::fft:
        return fft();
      case Prim::convolution:
        return convolution();
      case Prim::grouped_matmul:
        return grouped_matmul();
      case Prim::packed_matmul:
        return packed_matmul();
      case Prim::winograd:
        return winograd();
      case Prim::matmul:
        expect_matrices();
        expect(agree(type.sizes[last], in_[1].sizes[last - 1]), "has inner sizes that differ");
        type.sizes[last] = in_[1].sizes[last];
        return {compute_type(type.dtype), type.sizes};
      case Prim::attention:
        expect(in_.size() >= 3 && in_.size() <= 5, "needs queries, keys, values, and at most a mask and spans");
        in_.size() == 5 ? expect_spans() : expect_matrices();
        expect(agree(type.sizes[last], in_[1].sizes[last]) && agree(in_[1].sizes[last - 1], in_[2].sizes[last - 1]),
               "has sizes that differ");
        type.sizes[last] = in_[2].sizes[last];
        return {compute_type(type.dtype), type.sizes};
      default:
        dims(0);
        return type;
    }
  }

  Type collective() const {
    const auto& kind = get<std::string>(0);
    const auto& counts = get<Shape>(5);
    const int64_t ranks = get<Sym>(4).constant();
    expect(get<Sym>(3).constant() >= 0 && get<Sym>(3).constant() < ranks, "has a rank outside its group");
    expect(std::ssize(counts) == (kind == "all_to_all" ? 2 * ranks : kind == "shift"),
           "has the wrong number of counts");
    Type type = in_[0];
    if (kind == "all_reduce") return type;
    expect(type.rank() > 0, "needs rows");
    Sym& rows = type.sizes[0];
    if (kind == "all_gather" || kind == "agree") {
      rows = rows * ranks;
    } else if (kind == "reduce_scatter") {
      expect(rows.hint() % ranks == 0, "has rows that its ranks do not divide");
      rows = rows / ranks;
    } else if (kind == "all_to_all") {
      expect(agree(rows, std::accumulate(counts.begin(), counts.begin() + ranks, Sym())), "does not send all its rows");
      rows = std::accumulate(counts.begin() + ranks, counts.end(), Sym());
    } else {
      expect(kind == "shift", "is of an unknown kind");
    }
    return type;
  }

  Type storage() const {
    if (traits_.op == Prim::collective) return collective();
    if (traits_.op == Prim::call_out) return {DType::boolean, {}};
    if (traits_.op == Prim::result) return source();
    if (traits_.op == Prim::copy) expect(get<Shape>(0).size() == in_[0].sizes.size(), "needs a stride per dimension");
    if (traits_.op == Prim::update) {
      expect(in_[1].dtype == in_[2].dtype && agree(in_[1].sizes, in_[2].sizes),
             "needs a value of its destination's type");
      expect(get<std::string>(0) == replacing || is_fold(get<std::string>(0)), "combines in no known way");
    }
    return in_[0];
  }

  Type control() const {
    if (in_.empty()) return {DType::boolean, {}};
    Type type = in_[0];
    if (traits_.op == Prim::read) expect(type == Type{DType::i64, {}}, "needs one integer");
    if (traits_.op == Prim::carry)
      expect(type.dtype == in_[1].dtype && agree(type.sizes, in_[1].sizes), "changes the type of what a loop carries");
    if (traits_.op == Prim::merge) {
      expect(type.dtype == in_[1].dtype && type.rank() == in_[1].rank(), "needs operands of one dtype and rank");
      type.sizes = get<Shape>(0);
    }
    if (traits_.op == Prim::element) {
      expect(type.rank() > 0, "needs a dimension to go through");
      type.sizes.erase(type.sizes.begin());
    }
    if (traits_.op == Prim::stack) type.sizes.insert(type.sizes.begin(), get<Sym>(0));
    return type;
  }

  const PrimitiveTraits& traits_;
  const std::vector<Type>& in_;
  const Attributes& attributes_;
};

}  // namespace

Type infer_type(Prim op, const std::vector<Type>& operands, const Attributes& attributes) {
  return Inference(op, operands, attributes).type();
}

}  // namespace fusee
