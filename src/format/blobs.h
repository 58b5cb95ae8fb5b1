// Reads a file's blobs and checks them in one pass, on several threads.
#pragma once

#include <map>
#include <set>

#include "format/description.h"
#include "format/files.h"

namespace fusee {

inline constexpr size_t blob_alignment = 64;

uint64_t checksum_of(std::string_view blob);

enum class Placement : uint8_t {
  /// In the process's own memory, which later changes to the file do not reach.
  copied,
  /// In the page cache, which processes share. The file must not be written while they are in use.
  mapped,
  /// They are only checked.
  nowhere
};

struct Blobs {
  /// By the blob's number.
  std::map<uint32_t, std::string_view> bytes;
  std::shared_ptr<const void> memory;
};

/// Reads the entries `numbers` of `table`, which must lie inside the file. Throws BadFile, which says only what is
/// wrong.
Blobs read_blobs(const OpenFile& file, std::span<const Blob> table, const std::set<uint32_t>& numbers,
                 Placement placement);

}  // namespace fusee
