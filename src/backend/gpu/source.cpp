// A GPU thread has no vector registers, so each lane of a value becomes a variable of its own.

#include "backend/gpu/source.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "backend/gpu/accesses.h"
#include "core/error.h"
#include "core/join.h"

namespace fusee::gpu {
namespace {

using kernel::Instruction;
using kernel::Intrinsic;
using kernel::Op;

constexpr const char* intrinsic_names[] = {
#define FUSEE_NAME(name) #name,
    FUSEE_INTRINSICS(FUSEE_NAME)
#undef FUSEE_NAME
};

bool gives_value(Intrinsic intrinsic) {
  using enum Intrinsic;
  constexpr Intrinsic effects[] = {barrier,      atomic_add,      atomic_max,        copy_async,       commit_copies,
                                   await_copies, cluster_barrier, await_predecessor, release_successor};
  return std::ranges::count(effects, intrinsic) == 0;
}

std::vector<bool> live_instructions(const std::vector<Instruction>& body) {
  constexpr Op effects[] = {Op::store, Op::scatter, Op::set,       Op::prefetch,
                            Op::loop,  Op::branch,  Op::otherwise, Op::end};
  std::vector<bool> live(body.size());
  for (size_t i = body.size(); i-- > 0;) {
    const Instruction& instruction = body[i];
    live[i] = live[i] || std::ranges::count(effects, instruction.op) != 0 ||
              (instruction.op == Op::intrinsic && !gives_value(instruction.intrinsic));
    if (live[i])
      for (int operand : instruction.operands) live[operand] = true;
  }
  return live;
}

std::string math(std::string_view function, DType dtype, const Lanes& arguments) {
  return dtype == DType::f32 ? fmt::format("MATH_F32({})({})", function, join(arguments))
                             : fmt::format("{}({})", function, join(arguments));
}

std::string_view operator_of(Prim op) {
  using enum Prim;
  constexpr std::pair<Prim, std::string_view> operators[] = {
      {add, "+"},        {sub, "-"},    {mul, "*"},     {div, "/"},          {rem, "%"},
      {bit_and, "&"},    {bit_or, "|"}, {bit_xor, "^"}, {shift_left, "<<"},  {equal, "=="},
      {not_equal, "!="}, {less, "<"},   {neg, "-"},     {shift_right, ">>"}, {less_equal, "<="}};
  const auto* found = std::ranges::find(operators, op, &std::pair<Prim, std::string_view>::first);
  return found == std::end(operators) ? "" : found->second;
}

std::string arithmetic(Prim op, DType dtype, const Lanes& in) {
  const std::string_view sign = operator_of(op);
  if (is_float(dtype) && sign.empty())
    return math(op == Prim::abs ? "fabs" : op == Prim::round ? "rint" : traits_of(op).name, dtype, in);
  // Integers wrap around, which in C only those without a sign may.
  const bool wraps = op == Prim::add || op == Prim::sub || op == Prim::mul || op == Prim::shift_left || in.size() == 1;
  const std::string_view as = !wraps || is_float(dtype) ? "" : byte_size(dtype) == 8 ? "(u64)" : "(u32)";
  if (op == Prim::abs) return fmt::format("{0} < 0 ? -{1}{0} : {1}{0}", in[0], as);
  require(!sign.empty(), "there is no instruction for {}", traits_of(op).name);
  return in.size() == 1 ? fmt::format("{}{}{}", sign, as, in[0])
                        : fmt::format("{0}{1} {2} {0}{3}", as, in[0], sign, in[1]);
}

class Printer {
 public:
  explicit Printer(const std::vector<Instruction>& body) : body_(body), values_(body.size()), spaces_(body.size()) {
    const std::vector<bool> live = live_instructions(body);
    for (size_t i = 0; i < body.size(); ++i) {
      if (!live[i]) continue;
      spaces_[i] = space_of(body[i]);
      const bool is_empty_else = body[i].op == Op::otherwise && body[i + 1].op == Op::end;
      if (!is_empty_else) values_[i] = print(body[i]);
    }
  }

  const Statements& statements() const { return out_; }

 private:
  std::string_view space_of(const Instruction& instruction) const {
    if (instruction.op == Op::advance) return spaces_[instruction.operands[0]];
    return instruction.op == Op::intrinsic ? "SHARED" : "GLOBAL";
  }

  std::string type_of(const Instruction& instruction) const {
    if (instruction.type.is_pointer) return fmt::format("{} char*", space_of(instruction));
    return std::string(type_name(instruction.type.dtype));
  }

  const Lanes& operand(const Instruction& instruction, size_t i) const { return values_[instruction.operands[i]]; }
  DType operand_type(const Instruction& instruction, size_t i) const {
    return body_[instruction.operands[i]].type.dtype;
  }

  /// The lanes of all operands, one after another.
  Lanes flattened(const Instruction& instruction) const {
    Lanes all;
    for (int id : instruction.operands) all.insert(all.end(), values_[id].begin(), values_[id].end());
    return all;
  }

  std::string literal(const Instruction& constant) {
    const DType dtype = constant.type.dtype;
    if (dtype == DType::boolean) return constant.integer != 0 ? "true" : "false";
    if (!is_float(dtype))
      return dtype == DType::i32 && constant.integer >= 0 && constant.integer <= INT32_MAX
                 ? std::to_string(constant.integer)
                 : fmt::format("(({}){}ul)", name_of(dtype), static_cast<uint64_t>(constant.integer));
    const double value = dtype == DType::f32 ? static_cast<float>(constant.real) : constant.real;
    if (std::isfinite(value)) return fmt::format("({:a}{})", value, dtype == DType::f32 ? "f" : "");
    return out_.from_bits(dtype, dtype == DType::f32
                                     ? fmt::format("{:#x}u", std::bit_cast<uint32_t>(static_cast<float>(value)))
                                     : fmt::format("{:#x}ul", std::bit_cast<uint64_t>(value)));
  }

  std::string expression(const Instruction& instruction, const Lanes& in) {
    const DType from = operand_type(instruction, 0);
    const DType to = instruction.type.dtype;
    switch (instruction.op) {
      case Op::arithmetic:
        return arithmetic(instruction.prim, from, in);
      case Op::fma:
        return math("fma", to, in);
      case Op::quotient:
        return fmt::format("{} / {}", out_.to_bits(to, in[0]), out_.to_bits(to, in[1]));
      case Op::cast:
        if (is_half(from)) return out_.call(fmt::format("widen_{}", name_of(from)), in);
        return fmt::format("({}){}", type_name(to), in[0]);
      case Op::bitcast:
        return out_.from_bits(to, out_.to_bits(from, in[0]));
      case Op::select:
        return fmt::format("{} ? {} : {}", in[0], in[1], in[2]);
      case Op::advance:
        return fmt::format("{} + {}", in[0], in[1]);
      case Op::libm:
        return math(std::string_view(instruction.name).substr(0, instruction.name.size() - (to == DType::f32 ? 1 : 0)),
                    to, in);
      default:
        fail("a GPU kernel has an instruction that only a CPU has");
    }
  }

  Lanes lanewise(const Instruction& instruction) {
    Lanes result;
    for (int lane = 0; lane < instruction.type.lanes; ++lane) {
      Lanes in;
      for (int id : instruction.operands) in.push_back(values_[id][lane]);
      const bool rounds = instruction.op == Op::cast && is_half(instruction.type.dtype);
      result.push_back(rounds ? out_.rounded(instruction.type.dtype, in[0])
                              : out_.pure(type_of(instruction), expression(instruction, in)));
    }
    return result;
  }

  Lanes paired(DType dtype, const Lanes& halves) {
    Lanes words;
    for (size_t i = 0; i < halves.size(); i += 2)
      words.push_back(out_.pure("i32", out_.pair(dtype, halves[i], halves[i + 1])));
    return words;
  }

  Lanes access_memory(const Instruction& instruction) {
    const bool scattered = instruction.op == Op::gather || instruction.op == Op::scatter;
    const bool writes = instruction.op == Op::store || instruction.op == Op::scatter;
    const size_t mask_at = 1 + (scattered ? 1 : 0) + (writes ? 1 : 0);
    const Access access{
        spaces_[instruction.operands[0]],
        operand(instruction, 0)[0],
        instruction.type.dtype,
        instruction.alignment,
        instruction.op == Op::load && instruction.integer != 0,
        instruction.operands.size() > mask_at ? operand(instruction, mask_at) : Lanes(instruction.type.lanes, "true")};
    const auto move = [&](const Access& part, const Lanes& values) {
      if (!writes) return write_load(out_, part);
      write_store(out_, part, values);
      return values;
    };
    if (!scattered) return move(access, operand(instruction, mask_at - 1));
    Lanes result;
    for (int lane = 0; lane < instruction.type.lanes; ++lane) {
      const std::string pointer =
          fmt::format("{} + (i64){} * {}", access.pointer, operand(instruction, 1)[lane], byte_size(access.dtype));
      result.push_back(move({access.space, pointer, access.dtype, 1, false, {access.mask[lane]}},
                            {operand(instruction, mask_at - 1)[lane]})[0]);
    }
    return result;
  }

  Lanes intrinsic(const Instruction& instruction) {
    Lanes in = flattened(instruction);
    const DType dtype = in.empty() ? DType::i32 : operand_type(instruction, instruction.operands.size() - 1);
    if (instruction.intrinsic == Intrinsic::shift_unsigned)
      return {out_.pure(type_of(instruction), fmt::format("{} >> {}", out_.to_bits(dtype, in[0]), in[1]))};
    std::string name = intrinsic_names[static_cast<size_t>(instruction.intrinsic)];
    if (instruction.intrinsic == Intrinsic::multiply_high || instruction.intrinsic == Intrinsic::atomic_add)
      name += fmt::format("_{}", name_of(dtype));
    if (instruction.intrinsic == Intrinsic::multiply_high)
      return {out_.pure(type_of(instruction), out_.call(name, in))};
    if (gives_value(instruction.intrinsic) && instruction.type.lanes == 1)
      return {out_.declare(type_of(instruction), out_.call(name, in))};
    // Several results come first among the arguments.
    Lanes results =
        gives_value(instruction.intrinsic) ? variables(instruction, Lanes(instruction.type.lanes)) : Lanes();
    in.insert(in.begin(), results.begin(), results.end());
    out_.line("{};", out_.call(name, in));
    return results;
  }

  Lanes variables(const Instruction& instruction, Lanes initial) {
    for (std::string& lane : initial) lane = out_.declare(type_of(instruction), lane);
    return initial;
  }

  Lanes control_flow(const Instruction& instruction, const Lanes& in) {
    if (instruction.op == Op::loop) {
      const std::string counter = out_.declare(type_of(instruction));
      // Templates unroll what they want unrolled, and the compiler's own attempts cost time.
      out_.line("#pragma unroll 1");
      out_.open(fmt::format("for ({0} = {1}; {0} < {2}; ++{0})", counter, in[0], in[1]));
      return {counter};
    }
    if (instruction.op != Op::branch) out_.close();
    if (instruction.op != Op::end) out_.open(in.empty() ? "else" : fmt::format("if ({})", in[0]));
    return {};
  }

  Lanes print(const Instruction& instruction) {
    const Lanes in = flattened(instruction);
    const int lanes = instruction.type.lanes;
    Lanes result;
    switch (instruction.op) {
      case Op::parameter:
        return {fmt::format("{}{}", instruction.type.is_pointer ? "buffer" : "integer", instruction.integer)};
      case Op::constant:
        return {literal(instruction)};
      case Op::lane_numbers:
        for (int lane = 0; lane < lanes; ++lane) result.push_back(literal({.type = instruction.type, .integer = lane}));
        return result;
      case Op::splat:
        return Lanes(lanes, in[0]);
      case Op::shuffle:
        for (int pick : instruction.picks) result.push_back(in[pick]);
        return result;
      case Op::extract:
        require(body_[instruction.operands[1]].op == Op::constant, "a GPU cannot choose a lane at run time");
        return {in[body_[instruction.operands[1]].integer]};
      case Op::any:
        result = {in[0]};
        for (const std::string& lane : in)
          if (lane != result[0]) result[0] = out_.pure("bool", result[0] + " | " + lane);
        return result;
      case Op::bitcast:
        return std::ssize(in) == lanes ? lanewise(instruction) : paired(operand_type(instruction, 0), in);
      case Op::load:
      case Op::store:
      case Op::gather:
      case Op::scatter:
        return access_memory(instruction);
      case Op::prefetch:
        out_.line("{};", out_.call("fetch", in));
        return {};
      case Op::variable:
        return variables(instruction, Lanes(lanes));
      case Op::get:
        return variables(instruction, in);
      case Op::set:
        for (size_t lane = 0; lane < in.size() / 2; ++lane) out_.line("{} = {};", in[lane], in[in.size() / 2 + lane]);
        return {};
      case Op::intrinsic:
        return intrinsic(instruction);
      case Op::loop:
      case Op::branch:
      case Op::otherwise:
      case Op::end:
        return control_flow(instruction, in);
      default:
        return lanewise(instruction);
    }
  }

  const std::vector<Instruction>& body_;
  std::vector<Lanes> values_;
  std::vector<std::string_view> spaces_;
  Statements out_;
};

}  // namespace

std::string source_of(const kernel::simt::Kernel& kernel, Dialect dialect) {
  const Printer printer(kernel.function.body);
  Lanes parameters;
  for (size_t i = 0; i < kernel.buffers.size(); ++i) parameters.push_back(fmt::format("GLOBAL char* buffer{}", i));
  for (size_t i = 0; i < kernel.integers.size(); ++i) parameters.push_back(fmt::format("i64 integer{}", i));
  return fmt::format("#ifndef KERNEL\n{}\n#endif\n{}\nKERNEL({}, {}) {}{}({}) {{\n{}{}}}\n", prelude().in(dialect),
                     printer.statements().definitions(dialect), kernel.threads, kernel.resident_blocks,
                     kernel.cluster > 1 ? fmt::format("CLUSTER({}) ", kernel.cluster) : "", kernel.function.name,
                     join(parameters),
                     kernel.shared_bytes > 0 ? fmt::format("  SHARED_MEMORY({});\n", kernel.shared_bytes) : "",
                     printer.statements().text());
}

}  // namespace fusee::gpu
