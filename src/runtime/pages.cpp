#include "runtime/pages.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include "core/error.h"

namespace fusee {

Pages::Pages(size_t bytes) : size_(bytes) {
  constexpr size_t huge_page = size_t{2} << 20;
  const bool huge = bytes >= huge_page / 8;
  if (huge) size_ = (bytes + huge_page - 1) / huge_page * huge_page;
  size_t space = size_ + (huge ? huge_page : 1);
  void* start = mmap(nullptr, space, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail("cannot allocate {} bytes: {}", bytes, std::strerror(errno));
  mapping_.reset(start, [space](void* address) { munmap(address, space); });
  if (huge) madvise(std::align(huge_page, size_, start, space), size_, MADV_HUGEPAGE);
  data_ = static_cast<std::byte*>(start);
}

void Pages::make_executable() {
  // A program for empty inputs has no code, and QEMU refuses to protect nothing.
  if (size_ > 0 && mprotect(data_, size_, PROT_READ | PROT_EXEC) != 0)
    fail("cannot make generated code executable: {}", std::strerror(errno));
  __builtin___clear_cache(reinterpret_cast<char*>(data_), reinterpret_cast<char*>(data_ + size_));
}

}  // namespace fusee
