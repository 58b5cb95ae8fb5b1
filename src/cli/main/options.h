#pragma once

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

namespace fusee {

inline CLI::Range a_day_at_most() { return {0.001, 86400.0}; }

inline CLI::App& add_command(CLI::App& app, const char* name, const char* purpose) {
  CLI::App& added = *app.add_subcommand(name, purpose);
  added.add_flag("--json")->description("Print one JSON object");
  return added;
}

/// An option whose value goes to a command in Python, as the keyword `key`.
template <class Type>
CLI::Option* add_passed_on(CLI::App& command, nlohmann::json& given, const char* name, const char* key,
                           const char* help) {
  return command.add_option_function<Type>(name, [&given, key](const Type& value) { given[key] = value; }, help);
}

}  // namespace fusee
