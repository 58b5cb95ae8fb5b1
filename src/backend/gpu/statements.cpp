#include "backend/gpu/statements.h"

#include <algorithm>
#include <ranges>

#include "core/error.h"
#include "core/join.h"

namespace fusee::gpu {

std::string_view type_name(DType dtype) { return dtype == DType::boolean ? "bool" : name_of(dtype); }

void Statements::add_line(const std::string& text) { text_.append(2 * scopes_.size(), ' ').append(text).append("\n"); }

void Statements::open(const std::string& heading) {
  add_line(heading + " {");
  scopes_.emplace_back();
}

void Statements::close() {
  scopes_.pop_back();
  add_line("}");
}

std::string Statements::declare(std::string_view type, const std::string& initial) {
  std::string name = fmt::format("v{}", names_++);
  line("{} {}{}{};", type, name, initial.empty() ? "" : " = ", initial);
  return name;
}

std::string Statements::pure(std::string_view type, const std::string& expression) {
  const std::string key = std::string(type) + ' ' + expression;
  for (const auto& scope : scopes_)
    if (const auto found = scope.find(key); found != scope.end()) return found->second;
  return scopes_.back()[key] = declare(type, expression);
}

std::string Statements::call(const std::string& name, const Lanes& arguments) {
  called_.insert(name);
  return fmt::format("fusee_{}({})", name, join(arguments));
}

std::string Statements::from_bits(DType dtype, const std::string& bits) {
  if (is_float(dtype) && !is_narrow_float(dtype)) return call(fmt::format("as_{}", name_of(dtype)), {bits});
  return fmt::format("({})({})", type_name(dtype), bits);
}

std::string Statements::to_bits(DType dtype, const std::string& value) {
  if (is_float(dtype) && !is_narrow_float(dtype)) return call(fmt::format("bits_of_{}", name_of(dtype)), {value});
  return fmt::format("(u{}){}", 8 * byte_size(dtype), value);
}

std::string Statements::rounded(DType dtype, const std::string& value) {
  std::string name = pure(type_name(dtype), call(fmt::format("round_to_{}", name_of(dtype)), {value}));
  unrounded_[name] = value;
  return name;
}

std::string Statements::pair(DType dtype, const std::string& low, const std::string& high) {
  if (!unrounded_.contains(low) || !unrounded_.contains(high))
    return fmt::format("(u32)(u16){} | (u32)(u16){} << 16", low, high);
  return call(fmt::format("round_pair_to_{}", name_of(dtype)), {unrounded_[low], unrounded_[high]});
}

std::string Statements::definitions(Dialect dialect) const {
  for (const std::string& name : called_) {
    const auto found = std::ranges::find(spellings(), name, &Spelling::name);
    require(found != spellings().end() && !found->in(dialect).empty(), "this device has no {}", name);
  }
  // From the last to the first, since each may use those before it.
  std::string text;
  for (const Spelling& spelling : std::views::reverse(spellings()))
    if (called_.contains(spelling.name) || text.find(fmt::format("fusee_{}(", spelling.name)) != std::string::npos)
      text.insert(0,
                  fmt::format("#ifndef HAS_{0}\n#define HAS_{0}\n{1}\n#endif\n", spelling.name, spelling.in(dialect)));
  return text;
}

}  // namespace fusee::gpu
