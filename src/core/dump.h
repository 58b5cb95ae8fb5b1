#pragma once

#include <string>
#include <string_view>

namespace fusee {

/// Writes files to FUSEE_DUMP_DIR, if it is set, under names that sort in the order of writing.
class Dump {
 public:
  /// `series` names what the files have in common, and must differ from that of every other Dump in the process.
  explicit Dump(std::string_view series);

  bool is_on() const { return !prefix_.empty(); }
  void write(std::string_view name, const std::string& text);

 private:
  std::string prefix_;
  int files_ = 0;
};

}  // namespace fusee
