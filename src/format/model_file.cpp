#include "format/model_file.h"

#include <sys/mman.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <set>

#include "core/error.h"
#include "format/encoding.h"
#include "runtime/places.h"
#include "runtime/processor.h"
#include "runtime/strided.h"
#include "runtime/threads.h"

namespace fusee {
namespace {

static_assert(std::endian::native == std::endian::little);

/// A transfer that changes line ends changes these too.
constexpr std::string_view magic = "FUSEE\r\n\x1a";
constexpr size_t blob_alignment = 64;
/// Chunks are hashed by themselves, so that threads can share a blob.
constexpr size_t chunk_bytes = size_t{1} << 21;

struct Header {
  char magic[8];
  uint32_t version = format_version;
  uint32_t reserved = 0;
  uint64_t file_size = 0;
  Blob description;
  uint64_t reserved_too = 0;
  uint64_t checksum = 0;

  uint64_t own_checksum() const { return XXH3_64bits(this, offsetof(Header, checksum)); }
};
static_assert(sizeof(Header) == 64);

uint64_t chunk_checksum(std::string_view blob, size_t offset) {
  const std::string_view chunk = blob.substr(offset, chunk_bytes);
  return XXH3_64bits_withSeed(chunk.data(), chunk.size(), offset / chunk_bytes);
}

uint64_t checksum_of(std::string_view blob) {
  uint64_t sum = 0;
  for (size_t offset = 0; offset < blob.size(); offset += chunk_bytes) sum += chunk_checksum(blob, offset);
  return sum;
}

bool lies_in(const Blob& blob, std::string_view file) {
  return blob.offset % blob_alignment == 0 && blob.offset <= file.size() && blob.size <= file.size() - blob.offset;
}

[[noreturn]] void refuse_other_kind(const std::string& name, std::string_view bytes) {
  const std::string_view kind = guess_kind(bytes);
  if (kind == "a .pt2 archive")
    fail<BadFile>("fusee: {} is a .pt2 archive, not a .fusee file. Compile it first, with `fusee build`.", name);
  if (kind == "a .fusee file")
    fail<BadFile>("fusee: {} is damaged: it is cut off, or was copied as text. Copy or build it again.", name);
  fail<BadFile>("fusee: {} is {}{}not a .fusee file. `fusee build` and `fusee.export` make one.", name, kind,
                kind.empty() ? "" : ", ");
}

/// Has the system map many pages at once, where reading would fault on every few.
void map_in(std::string_view bytes) {
  constexpr uintptr_t page = 4096;
  const uintptr_t before = reinterpret_cast<uintptr_t>(bytes.data()) % page;
  if (bytes.size() >= 32 * page)
    madvise(const_cast<char*>(bytes.data() - before), before + bytes.size(), MADV_POPULATE_READ);
}

}  // namespace

ModelFile::ModelFile(const std::filesystem::path& path) : name_(path), file_(path) {
  const std::string_view bytes = file_.bytes();
  if (!bytes.starts_with(magic) || bytes.size() < sizeof(Header)) refuse_other_kind(name_, bytes);
  Header header{};
  std::memcpy(&header, bytes.data(), sizeof header);
  if (header.checksum != header.own_checksum() || header.version == 0) fail_as_damaged("its header is wrong");
  version_ = header.version;
  require<Unsupported>(version_ <= format_version,
                       "fusee: {} has format version {}, but this Fusee reads up to {}. Upgrade Fusee, or build the "
                       "file with this version.",
                       name_, version_, format_version);
  if (header.file_size != bytes.size())
    fail_as_damaged(fmt::format("it has {} bytes, but should have {}", bytes.size(), header.file_size));
  if (!lies_in(header.description, bytes)) fail_as_damaged("its description lies outside it");
  const std::string_view described = bytes.substr(header.description.offset, header.description.size);
  if (checksum_of(described) != header.description.checksum) fail_as_damaged("its description has a wrong checksum");
  try {
    description_ = decode_description(described);
  } catch (const BadFile& error) {
    fail_as_damaged(error.what());
  }
  for (const Blob& blob : description_.blobs)
    if (!lies_in(blob, bytes)) fail_as_damaged("a part lies outside it");
  for (const StateTensor& state : description_.states) {
    const std::optional<size_t> size = checked_bytes(state.type.dtype, evaluate(state.type.sizes, {}));
    if (!size || (state.blob && blob(*state.blob).size() != size)) fail_as_damaged("a state tensor has a wrong size");
  }
}

void ModelFile::fail_as_damaged(std::string_view reason) const {
  fail<BadFile>("fusee: {} is damaged: {}. Copy or build it again.", name_, reason);
}

std::string_view ModelFile::blob(uint32_t number) const {
  return file_.bytes().substr(description_.blobs[number].offset, description_.blobs[number].size);
}

void ModelFile::verify(const TargetCode& target) const {
  std::set<uint32_t> needed;
  for (const StateTensor& state : description_.states)
    if (state.blob) needed.insert(*state.blob);
  for (const Variant& variant : target.variants) {
    needed.insert(variant.program);
    for (const Source& source : variant.sources)
      if (source.kind == Source::Kind::blob) needed.insert(source.index);
  }
  std::vector<std::pair<uint32_t, size_t>> chunks;
  size_t total = 0;
  for (uint32_t number : needed) {
    total += blob(number).size();
    if (total > size()) fail_as_damaged("its parts overlap");
    for (size_t offset = 0; offset < blob(number).size(); offset += chunk_bytes) chunks.emplace_back(number, offset);
  }

  std::vector<std::atomic<uint64_t>> sums(description_.blobs.size());
  std::atomic<size_t> next = 0;
  const auto work = [&](int) {
    for (size_t task = next++; task < chunks.size(); task = next++) {
      const auto [number, offset] = chunks[task];
      map_in(blob(number).substr(offset, chunk_bytes));
      sums[number] += chunk_checksum(blob(number), offset);
    }
  };
  total > chunk_bytes ? launch_on_own_threads(usable_cores(), work) : work(0);
  for (uint32_t number : needed)
    if (sums[number] != description_.blobs[number].checksum)
      fail_as_damaged(fmt::format("the part at byte {} has a wrong checksum", description_.blobs[number].offset));
}

Program ModelFile::program(const Variant& variant) const {
  Program program;
  try {
    program = decode_program(blob(variant.program));
    fusee::verify(program);
  } catch (const Error& error) {
    fail_as_damaged(error.what());
  }
  const Interface& interface = description_.interface;
  const auto fits = [&](const Input& input, const Source& source) {
    switch (source.kind) {
      case Source::Kind::unused:
        return input.bytes == 0;
      case Source::Kind::input:
        return input.type.dtype == interface.inputs[source.index].type.dtype &&
               input.type.rank() == interface.inputs[source.index].type.rank();
      case Source::Kind::blob:
        return !input.is_written && input.bytes == std::ssize(blob(source.index));
      default:
        return input.type == description_.states[source.index].type;
    }
  };
  const auto calls_nothing = [&](const Step& step) {
    const auto* call = std::get_if<CallOutStep>(&step);
    return call != nullptr &&
           (call->phase != Phase::whole || call->id < 0 || call->id >= std::ssize(description_.custom_operators));
  };
  if (program.size_count != std::ssize(interface.sizes) || program.outputs.size() < interface.outputs.size() ||
      !std::ranges::equal(program.inputs, variant.sources, fits) || std::ranges::any_of(program.steps, calls_nothing))
    fail_as_damaged("a program does not fit the description");
  return program;
}

ModelWriter::ModelWriter(const std::filesystem::path& path) : file_(path) {
  file_.append(std::string(sizeof(Header), '\0'));
}

uint32_t ModelWriter::add(std::string_view bytes) {
  const XXH128_hash_t digest = XXH3_128bits(bytes.data(), bytes.size());
  const auto [entry, is_new] = by_digest_.try_emplace({digest.high64, digest.low64}, blobs_.size());
  if (is_new) {
    blobs_.push_back({padded(static_cast<int64_t>(file_.size()), blob_alignment), bytes.size(), checksum_of(bytes)});
    file_.write_at(blobs_.back().offset, bytes);
  }
  return entry->second;
}

uint64_t ModelWriter::finish(Description description) {
  description.blobs = blobs_;
  const uint32_t described = add(encode(description));
  Header header{.description = blobs_[described]};
  magic.copy(header.magic, magic.size());
  header.file_size = file_.size();
  header.checksum = header.own_checksum();
  file_.write_at(0, {reinterpret_cast<const char*>(&header), sizeof header});
  file_.finish();
  return header.file_size;
}

}  // namespace fusee
