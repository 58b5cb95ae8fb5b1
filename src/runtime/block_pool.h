#pragma once

#include <memory>

#include "runtime/pages.h"

namespace fusee {

/// Large blocks of memory that a program's calls borrow. A block is kept while calls go on needing it, since fresh
/// pages are slow, and otherwise returns to the system. Any number of threads may use one pool.
class BlockPool {
  struct Block;
  class State;

 public:
  /// Memory that is borrowed until this is destroyed.
  class Lease {
   public:
    Lease() = default;
    std::byte* data() const { return data_; }
    size_t size() const { return size_; }

   private:
    friend class BlockPool;
    std::byte* data_ = nullptr;
    size_t size_ = 0;
    std::shared_ptr<void> give_back_;
  };

  BlockPool();

  /// For one call. A small request is not worth a lock: it is served from `own`, which grows to at most 2 MB.
  Lease lease(size_t bytes, Pages& own);

 private:
  std::shared_ptr<State> state_;
};

}  // namespace fusee
