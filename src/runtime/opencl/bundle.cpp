#include "runtime/opencl/bundle.h"

#include <sstream>

#include "core/error.h"

namespace fusee::opencl {

std::string source_for_bundle(const DeviceFunction& function) {
  const std::string& source = function.source;
  constexpr std::string_view list_end = ") {";
  const size_t name = source.rfind(function.name + '(');
  const size_t end = source.find(list_end, name);
  require(end != std::string::npos, "the source of the kernel {} does not define it", function.name);
  const size_t start = name + function.name.size() + 1;

  std::string variables;
  std::istringstream parameters(source.substr(start, end - start));
  size_t position = 0;
  for (std::string declaration; std::getline(parameters >> std::ws, declaration, ','); ++position)
    variables += fmt::format("\n  {} = {}((__global long*)bundle)[{}];", declaration,
                             declaration.find('*') != std::string::npos ? "bundle + " : "", position);
  return fmt::format("{}__global char* bundle{}{}{}", source.substr(0, start), list_end, variables,
                     source.substr(end + list_end.size()));
}

}  // namespace fusee::opencl
