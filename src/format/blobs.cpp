// Each chunk of a blob has a hash of its own, so threads take runs of chunks. A thread reads a block at a time and
// hashes it while it is in the cache. The bytes come through `pread`, since a mapping of a truncated file raises
// SIGBUS.

#include "format/blobs.h"

#include <sys/mman.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "core/error.h"
#include "runtime/cpu/processor.h"
#include "runtime/cpu/threads.h"
#include "runtime/pages.h"
#include "runtime/places.h"

namespace fusee {
namespace {

/// Fixed by the format.
constexpr size_t chunk_bytes = size_t{2} << 20;
/// A block and its source fit in a level 2 cache of 512 KiB.
constexpr size_t block_bytes = size_t{128} << 10;
/// Several huge pages, so that two threads seldom fault on the same one, which both would then clear.
constexpr size_t run_bytes = size_t{8} << 20;

struct Chunk {
  uint32_t blob = 0;
  /// Among the chunks of its blob.
  uint64_t number = 0;
  uint64_t file_offset = 0;
  size_t size = 0;
  /// Null if the bytes are not kept.
  char* destination = nullptr;
  /// Missing until it has been read whole.
  std::optional<uint64_t> hash;
};

/// Has the system map many pages at once, where each would otherwise fault by itself.
void populate(std::string_view bytes, int advice) {
  constexpr uintptr_t page = 4096;
  const uintptr_t before = reinterpret_cast<uintptr_t>(bytes.data()) % page;
  if (bytes.size() >= 32 * page) madvise(const_cast<char*>(bytes.data() - before), before + bytes.size(), advice);
}

/// The memory that blobs are copied into, by several threads. Huge pages usually fill 3 times as fast as small ones.
/// But they are 6 times as slow if a hypervisor has taken the free ones back, and the system may also have to compact
/// memory for them. So two slow faults close together turn the rest into small pages.
class Destination {
 public:
  explicit Destination(size_t bytes) : pages_(bytes) {}

  char* data() const { return reinterpret_cast<char*>(pages_.data()); }

  void prepare(std::span<char> block) {
    const auto start = std::chrono::steady_clock::now();
    populate({block.data(), block.size()}, MADV_POPULATE_WRITE);
    const size_t prepared = prepared_ += block.size();
    if (std::chrono::steady_clock::now() - start < slow_fault || prepared + least_to_switch > pages_.size()) return;
    if (prepared < wary_until_.exchange(prepared + run_bytes) && !has_small_pages_.exchange(true))
      madvise(pages_.data(), pages_.size(), MADV_NOHUGEPAGE);
  }

 private:
  /// Clearing a huge page takes about 0.1 ms, and getting as many small ones 0.6 ms.
  static constexpr std::chrono::microseconds slow_fault{1500};
  /// With less to go, small pages save at most a tenth of a second, and make every call a few percent slower.
  static constexpr size_t least_to_switch = size_t{128} << 20;

  Pages pages_;
  /// Both count bytes.
  std::atomic<size_t> prepared_ = 0;
  std::atomic<size_t> wary_until_ = 0;
  std::atomic<bool> has_small_pages_ = false;
};

/// `memory` holds the chunk's destination, if it has one.
void read_chunk(const OpenFile& file, Chunk& chunk, Destination* memory, char* scratch) {
  XXH3_state_t state{};
  XXH3_64bits_reset_withSeed(&state, chunk.number);
  for (size_t done = 0; done < chunk.size; done += block_bytes) {
    const std::span block(chunk.destination != nullptr ? chunk.destination + done : scratch,
                          std::min(block_bytes, chunk.size - done));
    if (memory != nullptr) memory->prepare(block);
    if (!file.read_at(chunk.file_offset + done, block)) return;
    XXH3_64bits_update(&state, block.data(), block.size());
  }
  chunk.hash = XXH3_64bits_digest(&state);
}

std::vector<std::span<Chunk>> runs_of(std::span<Chunk> chunks) {
  std::vector<std::span<Chunk>> runs;
  while (!chunks.empty()) {
    size_t count = 0;
    for (size_t bytes = 0; count < chunks.size() && bytes < run_bytes; ++count) bytes += chunks[count].size;
    runs.push_back(chunks.first(count));
    chunks = chunks.subspan(count);
  }
  return runs;
}

/// `memory` may be null. `mapping` is the file's, or empty.
void read_chunks(const OpenFile& file, std::span<Chunk> chunks, Destination* memory, std::string_view mapping) {
  const std::vector<std::span<Chunk>> runs = runs_of(chunks);
  const int threads = runs.size() > 1 ? usable_cores() : 1;
  const auto scratch = std::make_unique_for_overwrite<char[]>(threads * block_bytes);
  std::atomic<size_t> next = 0;
  const auto work = [&](int thread) {
    for (size_t run = next++; run < runs.size(); run = next++)
      for (Chunk& chunk : runs[run]) {
        read_chunk(file, chunk, memory, &scratch[thread * block_bytes]);
        if (!mapping.empty()) populate(mapping.substr(chunk.file_offset, chunk.size), MADV_POPULATE_READ);
      }
  };
  threads > 1 ? launch_on_own_threads(threads, work) : work(0);
}

}  // namespace

uint64_t checksum_of(std::string_view blob) {
  uint64_t sum = 0;
  for (size_t offset = 0; offset < blob.size(); offset += chunk_bytes)
    sum += XXH3_64bits_withSeed(&blob[offset], std::min(chunk_bytes, blob.size() - offset), offset / chunk_bytes);
  return sum;
}

Blobs read_blobs(const OpenFile& file, std::span<const Blob> table, const std::set<uint32_t>& numbers,
                 Placement placement) {
  if (numbers.empty()) return {};
  size_t total = 0;
  for (const uint32_t number : numbers) {
    total += table[number].size;
    require<BadFile>(total <= file.size(), "its parts overlap");
  }

  Blobs blobs;
  std::shared_ptr<Destination> memory;
  char* destination = nullptr;
  std::string_view mapping;
  if (placement == Placement::copied) {
    blobs.memory = memory = std::make_shared<Destination>(total + numbers.size() * blob_alignment);
    destination = memory->data();
  } else if (placement == Placement::mapped) {
    const auto mapped = std::make_shared<MappedFile>(file);
    blobs.memory = mapped;
    mapping = mapped->bytes();
  }

  std::vector<Chunk> chunks;
  for (const uint32_t number : numbers) {
    const Blob& blob = table[number];
    for (size_t offset = 0; offset < blob.size; offset += chunk_bytes)
      chunks.push_back({number, offset / chunk_bytes, blob.offset + offset, std::min(chunk_bytes, blob.size - offset),
                        destination != nullptr ? destination + offset : nullptr});
    if (placement == Placement::mapped) blobs.bytes[number] = mapping.substr(blob.offset, blob.size);
    if (placement != Placement::copied) continue;
    blobs.bytes[number] = {destination, blob.size};
    destination += padded(static_cast<int64_t>(blob.size), blob_alignment);
  }
  read_chunks(file, chunks, memory.get(), mapping);

  std::map<uint32_t, uint64_t> sums;
  for (const Chunk& chunk : chunks) {
    if (!chunk.hash) fail<BadFile>("the part at byte {} cannot be read", table[chunk.blob].offset);
    sums[chunk.blob] += *chunk.hash;
  }
  for (const uint32_t number : numbers)
    require<BadFile>(sums[number] == table[number].checksum, "the part at byte {} has a wrong checksum",
                     table[number].offset);
  return blobs;
}

}  // namespace fusee
