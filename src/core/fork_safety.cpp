#include "core/fork_safety.h"

#include <pthread.h>

namespace fusee {
namespace {

/// Each DelayFork is a reader, and a fork is the writer. By default readers pass a waiting writer, so they can nest.
pthread_rwlock_t gate = PTHREAD_RWLOCK_INITIALIZER;

// The child's thread has a new id, under which it could not unlock.
[[maybe_unused]] const int registered =
    pthread_atfork([] { pthread_rwlock_wrlock(&gate); }, [] { pthread_rwlock_unlock(&gate); },
                   [] { pthread_rwlock_init(&gate, nullptr); });

}  // namespace

DelayFork::DelayFork() { pthread_rwlock_rdlock(&gate); }
DelayFork::~DelayFork() { pthread_rwlock_unlock(&gate); }

}  // namespace fusee
