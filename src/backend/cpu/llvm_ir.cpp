// Through LLVM's C interface, whose headers take no time to compile and do not change between versions.

#include "backend/cpu/llvm_ir.h"

#include <llvm-c/Core.h>

#include <memory>
#include <ranges>

#include "core/error.h"

namespace fusee::cpu {
namespace {

using kernel::Instruction;
using kernel::Op;
using kernel::ValueType;
using Ref = LLVMValueRef;

class Translator {
 public:
  explicit Translator(LLVMModuleRef module)
      : module_(module),
        context_(LLVMGetModuleContext(module)),
        owner_(LLVMCreateBuilderInContext(context_), LLVMDisposeBuilder),
        out_(owner_.get()) {}

  void translate(const kernel::Function& function) {
    body_ = &function.body;
    std::vector<LLVMTypeRef> parameters;
    for (const Instruction& instruction : function.body)
      if (instruction.op == Op::parameter) parameters.push_back(type_of(instruction.type));
    function_ = declare(function.name, LLVMVoidTypeInContext(context_), parameters);
    LLVMPositionBuilderAtEnd(out_, new_block());
    values_.resize(function.body.size());
    // Only variables in the entry block become registers.
    for (size_t i = 0; i < values_.size(); ++i)
      if (function.body[i].op == Op::variable) values_[i] = LLVMBuildAlloca(out_, type_of(function.body[i].type), "");
    for (size_t i = 0; i < values_.size(); ++i)
      if (function.body[i].op != Op::variable) values_[i] = translate(function.body[i]);
    LLVMBuildRetVoid(out_);
  }

 private:
  /// An open loop or branch.
  struct Scope {
    LLVMBasicBlockRef next;
    LLVMBasicBlockRef exit;
    Ref counter = nullptr;
    Ref end = nullptr;
  };

  LLVMBasicBlockRef new_block() const { return LLVMAppendBasicBlockInContext(context_, function_, ""); }
  static LLVMTypeRef widened(LLVMTypeRef element, int lanes) {
    return lanes == 1 ? element : LLVMVectorType(element, lanes);
  }
  LLVMTypeRef integer_type(int64_t bits) const { return LLVMIntTypeInContext(context_, bits); }
  Ref int32(int64_t value) const { return LLVMConstInt(integer_type(32), value, 1); }

  /// Values in half precision and fp8 are carried as their bits.
  LLVMTypeRef type_of(ValueType type) const {
    if (type.is_pointer) return LLVMPointerTypeInContext(context_, 0);
    if (type.dtype == DType::f32) return widened(LLVMFloatTypeInContext(context_), type.lanes);
    if (type.dtype == DType::f64) return widened(LLVMDoubleTypeInContext(context_), type.lanes);
    return widened(integer_type(type.dtype == DType::boolean ? 1 : byte_size(type.dtype) * 8), type.lanes);
  }

  Ref declare(const std::string& name, LLVMTypeRef result, std::vector<LLVMTypeRef> parameters) const {
    if (Ref known = LLVMGetNamedFunction(module_, name.c_str())) return known;
    Ref function =
        LLVMAddFunction(module_, name.c_str(), LLVMFunctionType(result, parameters.data(), parameters.size(), 0));
    LLVMSetVisibility(function, LLVMHiddenVisibility);
    for (std::string_view attribute : {"nounwind", "willreturn"}) {
      const unsigned kind = LLVMGetEnumAttributeKindForName(attribute.data(), attribute.size());
      LLVMAddAttributeAtIndex(function, LLVMAttributeFunctionIndex, LLVMCreateEnumAttribute(context_, kind, 0));
    }
    return function;
  }

  Ref call(Ref function, std::vector<Ref> arguments) const {
    return LLVMBuildCall2(out_, LLVMGlobalGetValueType(function), function, arguments.data(), arguments.size(), "");
  }

  Ref call(const std::string& name, LLVMTypeRef result, const std::vector<Ref>& arguments) const {
    std::vector<LLVMTypeRef> parameters;
    for (Ref argument : arguments) parameters.push_back(LLVMTypeOf(argument));
    return call(declare(name, result, parameters), arguments);
  }

  Ref intrinsic(std::string_view name, std::vector<LLVMTypeRef> overloads, std::vector<Ref> arguments) const {
    const unsigned id = LLVMLookupIntrinsicID(name.data(), name.size());
    return call(LLVMGetIntrinsicDeclaration(module_, id, overloads.data(), overloads.size()), std::move(arguments));
  }

  Ref real_arithmetic(Prim op, Ref a, Ref b) const {
    const auto unary = [&](std::string_view name) { return intrinsic(name, {LLVMTypeOf(a)}, {a}); };
    switch (op) {
      case Prim::neg:
        return LLVMBuildFNeg(out_, a, "");
      case Prim::abs:
        return unary("llvm.fabs");
      case Prim::floor:
        return unary("llvm.floor");
      case Prim::ceil:
        return unary("llvm.ceil");
      case Prim::trunc:
        return unary("llvm.trunc");
      case Prim::round:
        return unary("llvm.roundeven");
      case Prim::sqrt:
        return unary("llvm.sqrt");
      case Prim::add:
        return LLVMBuildFAdd(out_, a, b, "");
      case Prim::sub:
        return LLVMBuildFSub(out_, a, b, "");
      case Prim::mul:
        return LLVMBuildFMul(out_, a, b, "");
      case Prim::div:
        return LLVMBuildFDiv(out_, a, b, "");
      case Prim::equal:
        return LLVMBuildFCmp(out_, LLVMRealOEQ, a, b, "");
      case Prim::not_equal:
        return LLVMBuildFCmp(out_, LLVMRealUNE, a, b, "");
      case Prim::less:
        return LLVMBuildFCmp(out_, LLVMRealOLT, a, b, "");
      case Prim::less_equal:
        return LLVMBuildFCmp(out_, LLVMRealOLE, a, b, "");
      default:
        fail("there is no floating-point instruction for {}", traits_of(op).name);
    }
  }

  Ref integer_arithmetic(Prim op, Ref a, Ref b, bool is_signed) const {
    const auto binary = [&](LLVMOpcode opcode) { return LLVMBuildBinOp(out_, opcode, a, b, ""); };
    switch (op) {
      case Prim::neg:
        return LLVMBuildNeg(out_, a, "");
      case Prim::abs:
        return is_signed ? intrinsic("llvm.abs", {LLVMTypeOf(a)}, {a, LLVMConstNull(integer_type(1))}) : a;
      case Prim::add:
        return binary(LLVMAdd);
      case Prim::sub:
        return binary(LLVMSub);
      case Prim::mul:
        return binary(LLVMMul);
      case Prim::div:
        return binary(is_signed ? LLVMSDiv : LLVMUDiv);
      case Prim::rem:
        return binary(is_signed ? LLVMSRem : LLVMURem);
      case Prim::bit_and:
        return binary(LLVMAnd);
      case Prim::bit_or:
        return binary(LLVMOr);
      case Prim::bit_xor:
        return binary(LLVMXor);
      case Prim::shift_left:
        return binary(LLVMShl);
      case Prim::shift_right:
        return binary(is_signed ? LLVMAShr : LLVMLShr);
      case Prim::equal:
        return LLVMBuildICmp(out_, LLVMIntEQ, a, b, "");
      case Prim::not_equal:
        return LLVMBuildICmp(out_, LLVMIntNE, a, b, "");
      case Prim::less:
        return LLVMBuildICmp(out_, is_signed ? LLVMIntSLT : LLVMIntULT, a, b, "");
      case Prim::less_equal:
        return LLVMBuildICmp(out_, is_signed ? LLVMIntSLE : LLVMIntULE, a, b, "");
      default:
        fail("there is no integer instruction for {}", traits_of(op).name);
    }
  }

  Ref cast(Ref value, DType from, ValueType to) const {
    LLVMTypeRef type = type_of(to);
    LLVMTypeRef half = widened(LLVMHalfTypeInContext(context_), to.lanes);
    if (from == DType::f16) return LLVMBuildFPExt(out_, LLVMBuildBitCast(out_, value, half, ""), type, "");
    if (to.dtype == DType::f16) return LLVMBuildBitCast(out_, LLVMBuildFPTrunc(out_, value, half, ""), type, "");
    if (is_float(from) && is_float(to.dtype)) return LLVMBuildFPCast(out_, value, type, "");
    // Out of range, the result is whatever the processor gives, as in PyTorch, and not LLVM's poison.
    if (is_float(from)) return LLVMBuildFreeze(out_, LLVMBuildFPToSI(out_, value, type, ""), "");
    if (is_float(to.dtype))
      return LLVMBuildCast(out_, is_signed_integer(from) ? LLVMSIToFP : LLVMUIToFP, value, type, "");
    return LLVMBuildIntCast2(out_, value, type, is_signed_integer(from) ? 1 : 0, "");
  }

  static Ref constants(LLVMTypeRef element, const std::vector<int>& numbers) {
    std::vector<Ref> lanes;
    for (int number : numbers) lanes.push_back(LLVMConstInt(element, number, 1));
    return LLVMConstVector(lanes.data(), lanes.size());
  }

  Ref splat(Ref scalar, ValueType type) const {
    Ref first = LLVMBuildInsertElement(out_, LLVMGetPoison(type_of(type)), scalar, int32(0), "");
    return LLVMBuildShuffleVector(out_, first, LLVMGetPoison(type_of(type)),
                                  LLVMConstNull(type_of({DType::i32, type.lanes})), "");
  }

  Ref access_memory(const Instruction& instruction, const std::vector<Ref>& in) const {
    const Op op = instruction.op;
    LLVMTypeRef type = type_of(instruction.type);
    const int64_t alignment = byte_size(instruction.type.dtype);
    const bool scattered = op == Op::gather || op == Op::scatter;
    const bool writes = op == Op::store || op == Op::scatter;
    const size_t unmasked = 1 + (scattered ? 1 : 0) + (writes ? 1 : 0);
    if (!scattered && in.size() == unmasked) {
      Ref access = writes ? LLVMBuildStore(out_, in[1], in[0]) : LLVMBuildLoad2(out_, type, in[0], "");
      LLVMSetAlignment(access, alignment);
      constexpr std::string_view invariant = "invariant.load";
      if (instruction.integer != 0)
        LLVMSetMetadata(access, LLVMGetMDKindIDInContext(context_, invariant.data(), invariant.size()),
                        LLVMMDNodeInContext(context_, nullptr, 0));
      return access;
    }
    Ref mask = in.size() > unmasked ? in.back() : LLVMConstAllOnes(type_of({DType::boolean, instruction.type.lanes}));
    Ref offsets = scattered ? in[1] : nullptr;
    Ref place = scattered ? LLVMBuildGEP2(out_, type_of({instruction.type.dtype}), in[0], &offsets, 1, "") : in[0];
    const std::vector<LLVMTypeRef> overloads{type, LLVMTypeOf(place)};
    if (writes)
      return intrinsic(scattered ? "llvm.masked.scatter" : "llvm.masked.store", overloads,
                       {in[unmasked - 1], place, int32(alignment), mask});
    return intrinsic(scattered ? "llvm.masked.gather" : "llvm.masked.load", overloads,
                     {place, int32(alignment), mask, LLVMConstNull(type)});
  }

  Ref multiply_narrow(const Instruction& instruction, const std::vector<Ref>& in, ValueType from) const {
    const int64_t bytes = from.lanes * byte_size(from.dtype);
    const bool is_widest = bytes == 64;
    if (instruction.op == Op::sum_of_pairs)
      return intrinsic(is_widest ? "llvm.x86.avx512.pmaddw.d.512" : "llvm.x86.avx2.pmadd.wd", {},
                       {in[0], splat(LLVMConstInt(integer_type(16), 1, 0), from)});
    LLVMTypeRef as_bytes = type_of({DType::i8, static_cast<int>(bytes)});
    Ref a = LLVMBuildBitCast(out_, in[0], as_bytes, "");
    Ref b = LLVMBuildBitCast(out_, in[1], as_bytes, "");
    if (instruction.op == Op::byte_pairs)
      return intrinsic(is_widest ? "llvm.x86.avx512.pmaddubs.w.512" : "llvm.x86.avx2.pmadd.ub.sw", {}, {a, b});
    if (instruction.op == Op::byte_matrices)
      return intrinsic("llvm.aarch64.neon.smmla", {type_of(from), as_bytes}, {in[2], a, b});
    if (instruction.integer != 0) return intrinsic("llvm.aarch64.neon.sdot", {type_of(from), as_bytes}, {in[2], a, b});
    return intrinsic(is_widest ? "llvm.x86.avx512.vpdpbusd.512" : "llvm.x86.avx512.vpdpbusd.256", {},
                     {in[2], in[0], in[1]});
  }

  Ref look_up_bytes(std::vector<Ref> in, int bytes) const {
    LLVMTypeRef type = type_of({DType::i8, bytes});
    for (Ref& operand : in) operand = LLVMBuildBitCast(out_, operand, type, "");
    if (bytes == 16) return intrinsic("llvm.aarch64.neon.tbl1", {type}, in);
    return intrinsic(bytes == 64 ? "llvm.x86.avx512.pshuf.b.512" : "llvm.x86.avx2.pshuf.b", {}, in);
  }

  /// The test comes before the loop and at its end, so that what is invariant can be hoisted even if it could trap.
  Ref open_loop(Ref begin, Ref end) {
    LLVMBasicBlockRef before = LLVMGetInsertBlock(out_);
    Scope scope{.next = new_block(), .exit = new_block(), .end = end};
    LLVMBuildCondBr(out_, LLVMBuildICmp(out_, LLVMIntSLT, begin, end, ""), scope.next, scope.exit);
    LLVMPositionBuilderAtEnd(out_, scope.next);
    scope.counter = LLVMBuildPhi(out_, integer_type(64), "");
    LLVMAddIncoming(scope.counter, &begin, &before, 1);
    return scopes_.emplace_back(scope).counter;
  }

  void close_scope() {
    const Scope scope = scopes_.back();
    scopes_.pop_back();
    LLVMBasicBlockRef last = LLVMGetInsertBlock(out_);
    if (scope.counter != nullptr) {
      Ref next = LLVMBuildNSWAdd(out_, scope.counter, LLVMConstInt(integer_type(64), 1, 0), "");
      LLVMAddIncoming(scope.counter, &next, &last, 1);
      LLVMBuildCondBr(out_, LLVMBuildICmp(out_, LLVMIntSLT, next, scope.end, ""), scope.next, scope.exit);
    } else {
      LLVMBuildBr(out_, scope.exit);
    }
    LLVMMoveBasicBlockAfter(scope.exit, last);
    LLVMPositionBuilderAtEnd(out_, scope.exit);
  }

  void control_flow(const Instruction& instruction, const std::vector<Ref>& in) {
    const Op op = instruction.op;
    if (op == Op::end) return close_scope();
    if (op == Op::otherwise) {
      LLVMBuildBr(out_, scopes_.back().exit);
      return LLVMPositionBuilderAtEnd(out_, scopes_.back().next);
    }
    LLVMBasicBlockRef then = new_block();
    Ref branch = LLVMBuildCondBr(out_, in[0], then, scopes_.emplace_back(Scope{new_block(), new_block()}).next);
    if (instruction.integer != 0) {
      constexpr std::string_view kind = "prof";
      constexpr std::string_view name = "branch_weights";
      Ref weights[] = {LLVMMDStringInContext(context_, name.data(), name.size()), int32(1), int32(1 << 20)};
      LLVMSetMetadata(branch, LLVMGetMDKindIDInContext(context_, kind.data(), kind.size()),
                      LLVMMDNodeInContext(context_, weights, std::size(weights)));
    }
    LLVMPositionBuilderAtEnd(out_, then);
  }

  Ref translate(const Instruction& instruction) {
    std::vector<Ref> in;
    for (int operand : instruction.operands) in.push_back(values_[operand]);
    const ValueType from = in.empty() ? ValueType{} : (*body_)[instruction.operands[0]].type;
    LLVMTypeRef type = type_of(instruction.type);
    switch (instruction.op) {
      case Op::parameter:
        return LLVMGetParam(function_, instruction.integer);
      case Op::constant:
        if (is_float(instruction.type.dtype)) return LLVMConstReal(type, instruction.real);
        return LLVMConstTruncOrBitCast(LLVMConstInt(integer_type(64), instruction.integer, 1), type);
      case Op::lane_numbers: {
        std::vector<int> numbers;
        while (std::ssize(numbers) < instruction.type.lanes) numbers.push_back(static_cast<int>(numbers.size()));
        return constants(LLVMGetElementType(type), numbers);
      }
      case Op::arithmetic:
        if (is_float(from.dtype)) return real_arithmetic(instruction.prim, in.front(), in.back());
        return integer_arithmetic(instruction.prim, in.front(), in.back(), is_signed_integer(from.dtype));
      case Op::fma:
        return intrinsic("llvm.fma", {type}, in);
      case Op::dot_pairs: {
        LLVMTypeRef halves = LLVMVectorType(LLVMBFloatTypeInContext(context_), 2 * from.lanes);
        return intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", {},
                         {in[2], LLVMBuildBitCast(out_, in[0], halves, ""), LLVMBuildBitCast(out_, in[1], halves, "")});
      }
      case Op::dot_bytes:
      case Op::byte_pairs:
      case Op::sum_of_pairs:
      case Op::byte_matrices:
        return multiply_narrow(instruction, in, from);
      case Op::matrix:
        for (const int number : std::views::reverse(instruction.picks))
          in.insert(in.begin(), LLVMConstInt(integer_type(8), number, 0));
        return intrinsic("llvm.x86." + instruction.name, {}, in);
      case Op::quotient:
        return LLVMBuildUDiv(out_, in[0], in[1], "");
      case Op::cast:
        return cast(in[0], from.dtype, instruction.type);
      case Op::bitcast:
        return LLVMBuildBitCast(out_, in[0], type, "");
      case Op::select:
        return LLVMBuildSelect(out_, in[0], in[1], in[2], "");
      case Op::splat:
        return splat(in[0], instruction.type);
      case Op::shuffle:
        return LLVMBuildShuffleVector(out_, in[0], in[1], constants(integer_type(32), instruction.picks), "");
      case Op::lookup:
        return intrinsic(from.lanes == 16 ? "llvm.x86.avx512.permvar.sf.512" : "llvm.x86.avx2.permps", {}, in);
      case Op::lookup_bytes:
        return LLVMBuildBitCast(out_, look_up_bytes(in, 4 * from.lanes), type, "");
      case Op::extract:
        return LLVMBuildExtractElement(out_, in[0], in[1], "");
      case Op::any:
        return LLVMBuildIsNotNull(out_, LLVMBuildBitCast(out_, in[0], integer_type(from.lanes), ""), "");
      case Op::advance:
        return LLVMBuildGEP2(out_, integer_type(8), in[0], &in[1], 1, "");
      case Op::load:
      case Op::store:
      case Op::gather:
      case Op::scatter:
        return access_memory(instruction, in);
      case Op::prefetch:
        return intrinsic("llvm.prefetch", {type_of(from)}, {in[0], int32(0), int32(4 - instruction.integer), int32(1)});
      case Op::get:
        return LLVMBuildLoad2(out_, type, in[0], "");
      case Op::set:
        return LLVMBuildStore(out_, in[1], in[0]);
      case Op::call:
        return call(instruction.name, LLVMVoidTypeInContext(context_), in);
      case Op::libm:
        return call(instruction.name, type, in);
      case Op::loop:
        return open_loop(in[0], in[1]);
      default:
        control_flow(instruction, in);
        return nullptr;
    }
  }

  LLVMModuleRef module_;
  LLVMContextRef context_;
  std::unique_ptr<LLVMOpaqueBuilder, decltype(&LLVMDisposeBuilder)> owner_;
  LLVMBuilderRef out_;
  Ref function_ = nullptr;
  const std::vector<Instruction>* body_ = nullptr;
  std::vector<Ref> values_;
  std::vector<Scope> scopes_;
};

}  // namespace

void add_to_module(const kernel::Function& function, LLVMModuleRef module) { Translator(module).translate(function); }

}  // namespace fusee::cpu
