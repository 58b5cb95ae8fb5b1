#pragma once

#include <string>

namespace fusee {

/// Every environment variable that Fusee reads. Unset ones are empty.
struct Environment {
  std::string cpu;           ///< FUSEE_CPU
  std::string dump_dir;      ///< FUSEE_DUMP_DIR
  std::string matmul;        ///< FUSEE_MATMUL
  bool log = false;          ///< FUSEE_LOG
  bool opencl_copy = false;  ///< FUSEE_OPENCL_COPY
  bool perf_map = false;     ///< FUSEE_PERF_MAP
};

Environment read_environment();

}  // namespace fusee
