#pragma once

#include <cstdint>
#include <string>

namespace fusee {

/// Every environment variable that Fusee reads. Unset ones are empty.
struct Environment {
  std::string cache_bytes;   ///< FUSEE_CACHE_BYTES
  std::string cache_dir;     ///< FUSEE_CACHE_DIR, or else the usual place, if the user has one
  std::string cpu;           ///< FUSEE_CPU
  std::string dump_dir;      ///< FUSEE_DUMP_DIR
  std::string matmul;        ///< FUSEE_MATMUL
  std::string tuning_dir;    ///< FUSEE_TUNING_DIR, or else a folder in the cache's
  bool log = false;          ///< FUSEE_LOG
  bool opencl_copy = false;  ///< FUSEE_OPENCL_COPY
  bool perf_map = false;     ///< FUSEE_PERF_MAP
};

Environment read_environment();

/// The most bytes that the cache may hold. Throws if FUSEE_CACHE_BYTES is not a number.
uint64_t cache_limit();

}  // namespace fusee
