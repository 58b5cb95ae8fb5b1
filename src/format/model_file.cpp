#include "format/model_file.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/error.h"
#include "core/pairs.h"
#include "format/encoding.h"
#include "runtime/module.h"
#include "runtime/places.h"
#include "runtime/strided.h"

namespace fusee {
namespace {

static_assert(std::endian::native == std::endian::little);

/// A transfer that changes line ends changes these too.
constexpr std::string_view magic = "FUSEE\r\n\x1a";
/// The bytes that `guess_kind` looks at.
constexpr size_t telling_bytes = 512;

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

bool lies_in(const Blob& blob, size_t file_size) {
  return blob.offset % blob_alignment == 0 && blob.offset <= file_size && blob.size <= file_size - blob.offset;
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

}  // namespace

ModelFile::ModelFile(const std::filesystem::path& path) : file_(path) {
  std::string start(std::min(size(), telling_bytes), '\0');
  if (!file_.read_at(0, start)) fail_as_damaged("its header cannot be read");
  if (!start.starts_with(magic) || start.size() < sizeof(Header)) refuse_other_kind(name(), start);
  Header header{};
  std::memcpy(&header, start.data(), sizeof header);
  if (header.checksum != header.own_checksum() || header.version == 0) fail_as_damaged("its header is wrong");
  version_ = header.version;
  require<Unsupported>(version_ <= format_version,
                       "fusee: {} has format version {}, but this Fusee reads up to {}. Upgrade Fusee, or build the "
                       "file with this version.",
                       name(), version_, format_version);
  if (header.file_size != size())
    fail_as_damaged(fmt::format("it has {} bytes, but should have {}", size(), header.file_size));
  if (!lies_in(header.description, size())) fail_as_damaged("its description lies outside it");
  const Blobs described = read({&header.description, 1}, {0}, Placement::copied);
  try {
    description_ = decode_description(described.bytes.at(0));
  } catch (const BadFile& error) {
    fail_as_damaged(error.what());
  }
  for (const Blob& blob : description_.blobs)
    if (!lies_in(blob, size())) fail_as_damaged("a part lies outside it");
  for (const StateTensor& state : description_.states) {
    const std::optional<size_t> size = checked_bytes(state.type.dtype, evaluate(state.type.sizes, {}));
    if (!size || (state.blob && size_of_blob(*state.blob) != size)) fail_as_damaged("a state tensor has a wrong size");
  }
}

void ModelFile::fail_as_damaged(std::string_view reason) const {
  require<BadFile>(!file_.has_changed(),
                   "fusee: {} was written while it was being loaded. Load it again when the writing has finished.",
                   name());
  fail<BadFile>("fusee: {} is damaged: {}. Copy or build it again.", name(), reason);
}

Blobs ModelFile::read(std::span<const Blob> table, const std::set<uint32_t>& numbers, Placement placement) const try {
  return read_blobs(file_, table, numbers, placement);
} catch (const BadFile& error) {
  if (without_prefix(error.what()) != error.what()) throw;
  fail_as_damaged(error.what());
}

Blobs ModelFile::weights(const TargetCode& target, Placement placement) const {
  std::set<uint32_t> numbers;
  for (const Variant& variant : target.variants)
    for (const Source& source : variant.sources)
      if (source.kind == Source::Kind::blob) numbers.insert(source.index);
  return read(description_.blobs, numbers, placement);
}

Blobs ModelFile::initial_state(Placement placement) const {
  std::set<uint32_t> numbers;
  for (const StateTensor& state : description_.states)
    if (state.blob) numbers.insert(*state.blob);
  return read(description_.blobs, numbers, placement);
}

Attachments ModelFile::attachments() const {
  std::set<uint32_t> numbers;
  for (const Attachment& attachment : description_.attachments) numbers.insert(attachment.blob);
  const Blobs blobs = read(description_.blobs, numbers, Placement::copied);
  Attachments attachments{.memory = blobs.memory};
  for (const auto& [name, blob] : description_.attachments) attachments.bytes[name] = blobs.bytes.at(blob);
  return attachments;
}

Program ModelFile::program(const Variant& variant) const {
  const Blobs encoded = read(description_.blobs, {variant.program}, Placement::copied);
  Program program;
  try {
    program = decode_program(encoded.bytes.at(variant.program));
    fusee::verify(program);
  } catch (const Error& error) {
    fail_as_damaged(error.what());
  }
  const Interface& interface = description_.interface;
  const auto fits = [&](const Input& input, const Source& source) {
    switch (source.kind) {
      case Source::Kind::unused:
        return input.bytes == 0;
      case Source::Kind::input: {
        const Type given = pair_type(interface.inputs[source.index].type);
        return input.type.dtype == given.dtype && input.type.rank() == given.rank();
      }
      case Source::Kind::blob:
        return !input.is_written && input.bytes == static_cast<int64_t>(size_of_blob(source.index));
      default:
        return input.type == pair_type(description_.states[source.index].type);
    }
  };
  const auto holds = [](const BufferView& output, const Port& port) {
    const Shape& sizes = output.type.sizes;
    return !is_complex(port.type.dtype) ||
           (output.type.dtype == part_type(port.type.dtype) && !sizes.empty() && sizes.back() == 2);
  };
  const auto calls_nothing = [&](const Step& step) {
    const auto* call = std::get_if<CallOutStep>(&step);
    return call != nullptr &&
           (call->phase != Phase::whole || call->id < 0 || call->id >= std::ssize(description_.custom_operators));
  };
  const auto has_bad_call = [&](const Program& part) { return std::ranges::any_of(part.steps, calls_nothing); };
  if (program.size_count != std::ssize(interface.sizes) || program.outputs.size() < interface.outputs.size() ||
      !std::ranges::equal(std::span(program.outputs).first(interface.outputs.size()), interface.outputs, holds) ||
      !std::ranges::equal(program.inputs, variant.sources, fits) ||
      std::ranges::any_of(parts_of(program), has_bad_call))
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
