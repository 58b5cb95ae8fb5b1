// Checks the options that are plain values, and puts each collection among them in one form, for the cache's keys.

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"
#include "core/error.h"
#include "core/join.h"
#include "passes/freeze/format_names.h"
#include "passes/pipeline.h"

namespace nb = nanobind;

namespace fusee {
namespace {

constexpr std::string_view modes[] = {"default", "reduce-overhead", "max-autotune"};
constexpr int most_tuning_seconds = 86400;

std::string repr_of(nb::handle value) { return nb::cast<std::string>(nb::repr(value)); }

/// Empty for anything but a string.
std::string text_in(nb::handle value) {
  std::string text;
  return nb::try_cast(value, text) ? text : "";
}

void require_type(bool condition, std::string_view name, std::string_view must, nb::handle value) {
  if (!condition)
    throw nb::type_error(fmt::format("fusee: the option '{}' must {}, not {}.", name, must, repr_of(value)).c_str());
}

bool is_collection(nb::handle value) {
  return nb::isinstance<nb::list>(value) || nb::isinstance<nb::tuple>(value) || nb::isinstance<nb::set>(value);
}

bool all_items(nb::handle items, FunctionRef<bool(nb::handle)> holds) {
  for (const nb::handle item : items)
    if (!holds(item)) return false;
  return true;
}

nb::object sorted_once(nb::handle items) {
  nb::list distinct{nb::set(items)};
  distinct.sort();
  return nb::tuple(distinct);
}

nb::object checked_integers(std::string_view name, nb::handle value, int lowest) {
  if (value.is_none()) return nb::tuple();
  const auto is_valid = [&](nb::handle item) {
    int number = 0;
    return PyLong_CheckExact(item.ptr()) && nb::try_cast(item, number) && number >= lowest;
  };
  require<BadInput>((is_collection(value) || PyRange_Check(value.ptr())) && all_items(value, is_valid),
                    "fusee: the option '{}' must be a list of integers from {} up, not {}.", name, lowest,
                    repr_of(value));
  return sorted_once(value);
}

nb::object checked_patterns(std::string_view name, nb::handle value) {
  if (value.is_none()) return nb::tuple();
  if (nb::isinstance<nb::str>(value)) return nb::make_tuple(value);
  require_type(is_collection(value) && all_items(value, [](nb::handle item) { return nb::isinstance<nb::str>(item); }),
               name, "be a list of patterns for names", value);
  return sorted_once(value);
}

bool is_device_name(std::string_view name) {
  const std::string_view kind = name.substr(0, name.find(':'));
  if (kind != "cuda" && kind != "opencl") return name == "cpu";
  const std::string_view number = name.substr(std::min(kind.size() + 1, name.size()));
  return name == kind || (!number.empty() && number.size() <= 4 && number.find_first_not_of("0123456789") == name.npos);
}

void check_passes(nb::handle value) {
  PassOptions options;
  require_type(nb::isinstance<nb::dict>(value) && nb::try_cast(value, options.enabled, false), "passes",
               "map names to True or False", value);
  validate(options);
}

void check_value(std::string_view name, nb::handle value) {
  if (name == "quantize" && !value.is_none())
    require<BadInput>(std::ranges::count(weight_format_names, text_in(value)) > 0,
                      "fusee: cannot quantize to {}. The formats are {}.", repr_of(value), join(weight_format_names));
  if (name == "mode")
    require<BadInput>(std::ranges::count(modes, text_in(value)) > 0, "fusee: there is no mode {}. The modes are {}.",
                      repr_of(value), join(modes));
  if (double seconds = 0; name == "tuning_seconds")
    require<BadInput>((PyLong_CheckExact(value.ptr()) || PyFloat_CheckExact(value.ptr())) &&
                          nb::try_cast(value, seconds) && seconds > 0 && seconds <= most_tuning_seconds,
                      "fusee: the option 'tuning_seconds' must be above 0 and at most {}, not {}.", most_tuning_seconds,
                      repr_of(value));
  if (name == "cache" || name == "fallback" || name == "freeze" || name == "skip_padding" ||
      (name == "capture" && !value.is_none()))
    require_type(nb::isinstance<nb::bool_>(value), name, "be True or False", value);
  if (name == "device" && !value.is_none())
    require<BadInput>(is_device_name(text_in(value)),
                      "fusee: there is no device {}. The devices are cpu, cuda and opencl, which reaches Intel's and "
                      "AMD's GPUs; a number picks one of several, as in 'opencl:1'.",
                      repr_of(value));
  if (name == "passes") check_passes(value);
}

/// `names` are those of all options.
nb::dict checked_options(const nb::dict& given, const std::vector<std::string>& names) {
  nb::dict checked;
  for (const auto [key, value] : given) {
    const std::string name = text_in(key);
    require<BadInput>(std::ranges::count(names, name) > 0, "fusee: there is no option {}. The options are {}.",
                      repr_of(key), join(names));
    check_value(name, value);
    checked[key] = name == "capture_sizes" || name == "compile_sizes" ? checked_integers(name, value, 1)
                   : name == "eager_pieces"                           ? checked_integers(name, value, 0)
                   : name == "keep_exact"                             ? checked_patterns(name, value)
                                                                      : nb::borrow(value);
  }
  return checked;
}

}  // namespace

void bind_options(nb::module_& module) { module.def("checked_options", checked_options); }

}  // namespace fusee
