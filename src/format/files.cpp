#include "format/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "core/error.h"

namespace fusee {
namespace {

using namespace std::string_view_literals;

std::atomic<const char*> last_unfinished{nullptr};

}  // namespace

// Without O_NONBLOCK, opening a pipe would wait for its writer.
OpenFile::OpenFile(const std::filesystem::path& path)
    : name_(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail<BadFile>("fusee: cannot open {}: {}.", name_, std::strerror(errno));
  closing_ = Handle([descriptor = descriptor_] { close(descriptor); });
  struct stat status{};
  const bool is_file = fstat(descriptor_, &status) == 0 && S_ISREG(status.st_mode);
  require<BadFile>(is_file, "fusee: {} is {}, not a file.", name_,
                   S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device");
  size_ = status.st_size;
  modified_ = status.st_mtim;
}

bool OpenFile::read_at(uint64_t offset, std::span<char> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    bytes = bytes.subspan(count);
    offset += count;
  }
  return true;
}

bool OpenFile::has_changed() const {
  struct stat status{};
  return fstat(descriptor_, &status) != 0 || std::cmp_not_equal(status.st_size, size_) ||
         status.st_mtim.tv_sec != modified_.tv_sec || status.st_mtim.tv_nsec != modified_.tv_nsec;
}

MappedFile::MappedFile(const OpenFile& file) : size_(file.size()) {
  if (size_ == 0) return;
  void* start = mmap(nullptr, size_, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (start == MAP_FAILED) fail<BadFile>("fusee: cannot map {}: {}.", file.name(), std::strerror(errno));
  mapping_.reset(static_cast<const char*>(start), [start, size = size_](const char*) { munmap(start, size); });
}

void MappedFile::drop_pages(std::string_view part) const {
  // A fault also maps the neighbours of its page, as far as a huge page reaches.
  constexpr size_t margin = size_t{2} << 20;
  const size_t offset = part.data() - mapping_.get();
  const size_t first = (std::max(offset, margin) - margin) / margin * margin;
  madvise(const_cast<char*>(mapping_.get()) + first, std::min(offset + part.size() + margin, size_) - first,
          MADV_DONTNEED);
}

std::string_view guess_kind(std::string_view bytes) {
  if (bytes.empty()) return "empty";
  if (bytes.starts_with("FUSEE")) return "a .fusee file";
  if (bytes.starts_with("PK\3\4")) {
    // PyTorch writes these entries first.
    const std::string_view start = bytes.substr(0, 512);
    // A weight that is pickled has a data.pkl of its own.
    if (start.find("/data/weights/") != std::string_view::npos) return "a .pt2 archive";
    if (start.find("/data.pkl") != std::string_view::npos) return "a torch.save checkpoint";
    if (start.find(".npy") != std::string_view::npos) return "a NumPy archive";
    return start.find("/data/") != std::string_view::npos ? "a .pt2 archive" : "a zip archive";
  }
  if (bytes.starts_with("\x80\x02\x8a\x0a")) return "a torch.save checkpoint";
  if (bytes.starts_with("\x93NUMPY")) return "a NumPy array";
  if (bytes.starts_with("GGUF")) return "a GGUF model";
  if (bytes.starts_with("\x1f\x8b")) return "compressed with gzip";
  if (bytes.starts_with("version https://git-lfs")) return "a pointer of Git LFS, which `git lfs pull` replaces";
  if (bytes.size() > 8 && bytes.substr(4, 5) == "\0\0\0\0{"sv) return "a safetensors file";
  // A ModelProto begins with its field 1, a small version, and then a field with a length.
  if (bytes.size() > 2 && bytes[0] == 8 && bytes[1] > 0 && bytes[1] < 64 && (bytes[2] & 7) == 2) return "an ONNX model";
  return "";
}

NewFile::NewFile(const std::filesystem::path& path) : path_(path) {
  std::error_code ignored;
  // A link stays a link.
  if (std::filesystem::is_symlink(path, ignored) && std::filesystem::exists(path, ignored))
    path_ = std::filesystem::canonical(path);
  struct stat old{};
  const bool exists = stat(path_.c_str(), &old) == 0;
  require(!exists || S_ISREG(old.st_mode), "fusee: cannot write {}: it is {}, not a file.", path.string(),
          S_ISDIR(old.st_mode) ? "a folder" : "a pipe or a device");
  // Not mkstemp, which would ignore the umask.
  for (int attempt = 0; descriptor_ < 0; ++attempt) {
    unfinished_ = path_.parent_path() / fmt::format(".fusee-unfinished-{}-{}", getpid(), attempt);
    descriptor_ = open(unfinished_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    check(descriptor_ >= 0 || errno == EEXIST);
  }
  if (exists) fchmod(descriptor_, old.st_mode & 0777);
  last_unfinished = unfinished_.c_str();
}

NewFile::~NewFile() {
  const char* own = unfinished_.c_str();
  last_unfinished.compare_exchange_strong(own, nullptr);
  if (descriptor_ < 0) return;
  close(descriptor_);
  unlink(unfinished_.c_str());
}

void NewFile::check(bool succeeded) const {
  if (!succeeded) fail("fusee: cannot write {}: {}.", path_.string(), std::strerror(errno));
}

void NewFile::write_at(uint64_t offset, std::string_view bytes) {
  size_ = std::max(size_, offset + bytes.size());
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    check(written > 0);
    bytes.remove_prefix(written);
    offset += written;
  }
}

void NewFile::finish() {
  check(fsync(descriptor_) == 0 && rename(unfinished_.c_str(), path_.c_str()) == 0);
  close(std::exchange(descriptor_, -1));
}

void NewFile::abandon() {
  if (const char* path = last_unfinished) unlink(path);
}

}  // namespace fusee
