#pragma once

#include <nlohmann/json.hpp>

#include "core/error.h"

namespace fusee {

using Json = nlohmann::json;

/// Unlike a loop over the value itself, it refuses what is no array.
inline const Json::array_t& items_of(const Json& value) { return value.get_ref<const Json::array_t&>(); }
inline const Json::object_t& members_of(const Json& value) { return value.get_ref<const Json::object_t&>(); }
inline const std::string& text_in(const Json& value) { return value.get_ref<const std::string&>(); }

/// Unlike `get`, it neither rounds nor wraps.
inline int64_t integer_in(const Json& value) {
  require<BadFile>(value.is_number_integer() && !(value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX),
                   "it has a {} where an integer of 64 bits belongs", value.type_name());
  return value.get<int64_t>();
}

/// Without the library's code for it.
inline std::string_view reason_of(const Json::exception& error) {
  const std::string_view message = error.what();
  return message.substr(message.find(' ') + 1, 200);
}

/// Null if the member is missing or null.
inline const Json* member(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

}  // namespace fusee
