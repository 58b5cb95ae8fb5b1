// The few functions of libfmt that the runtime calls, so that it needs no such library. Using only its headers
// throughout would compile them again for every file.
#undef FMT_SHARED
#define FMT_HEADER_ONLY 1  // NOLINT(clang-diagnostic-macro-redefined)
#include <fmt/format.h>

namespace {

[[gnu::used]] constexpr std::string (*format)(fmt::string_view, fmt::format_args) = fmt::vformat;
[[gnu::used]] constexpr void (*print)(std::FILE*, fmt::string_view, fmt::format_args) = fmt::vprint;
[[gnu::used]] constexpr auto assertion = fmt::detail::assert_fail;

}  // namespace
