#include "passes/lower/lower_repack.h"

#include "graph/rewrite.h"

namespace fusee {
namespace {

DType unsigned_like(DType dtype) {
  const int64_t bytes = byte_size(dtype);
  return bytes == 1 ? DType::u8 : bytes == 2 ? DType::u16 : bytes == 4 ? DType::u32 : DType::u64;
}

class Repacker {
 public:
  Repacker(Graph& graph, const Node& repack)
      : graph_(graph), source_(as(Prim::bitcast, repack.operands[0], unsigned_like(repack.operands[0]->type.dtype))) {
    const Type bits{unsigned_like(repack.type.dtype), repack.sizes()};
    result = as(Prim::bitcast, byte_size(bits.dtype) < source_bytes() ? split(bits) : joined(bits), repack.type.dtype);
  }

  Node* result = nullptr;

 private:
  int64_t source_bytes() const { return byte_size(source_->type.dtype); }
  Node* as(Prim op, Node* value, DType dtype) { return graph_.add(op, {value}, {dtype}); }

  Node* expanded(Node* value, const Shape& from, const Shape& to) {
    return graph_.add(Prim::expand, {graph_.reshape(value, from)}, {to});
  }

  /// The low bits come first.
  Node* split(const Type& to) {
    const int64_t parts = source_bytes() / byte_size(to.dtype);
    Shape column = source_->sizes();
    Shape row(column.size(), 1);
    Shape all = column;
    column.emplace_back(1);
    row.emplace_back(parts);
    all.emplace_back(parts);
    Node* bits = graph_.full({DType::i64, {parts}}, static_cast<double>(8 * byte_size(to.dtype)));
    Node* counts = graph_.add(Prim::mul, {graph_.add(Prim::iota, {}, {Sym(parts)}), bits});
    Node* shifted = graph_.add(Prim::shift_right, {expanded(source_, column, all),
                                                   expanded(as(Prim::cast, counts, source_->type.dtype), row, all)});
    return graph_.reshape(as(Prim::cast, shifted, to.dtype), to.sizes);
  }

  Node* joined(const Type& to) {
    const int64_t parts = byte_size(to.dtype) / source_bytes();
    Node* whole = graph_.full(to, 0);
    for (int64_t part = 0; part < parts && product(to.sizes) != 0; ++part) {
      Node* slice = graph_.add(Prim::slice, {source_}, {Sym(to.rank() - 1), Sym(part), to.sizes.back(), Sym(parts)});
      Node* count = graph_.full(to, static_cast<double>(8 * source_bytes() * part));
      whole = graph_.add(Prim::bit_or, {whole, graph_.add(Prim::shift_left, {as(Prim::cast, slice, to.dtype), count})});
    }
    return whole;
  }

  Graph& graph_;
  Node* source_;
};

}  // namespace

int lower_repack(Graph& graph) {
  return rewrite(graph, [&](Node& node) { return node.op == Prim::repack ? Repacker(graph, node).result : nullptr; });
}

}  // namespace fusee
