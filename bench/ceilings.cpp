// Measures what the machine can do at best: fp32 multiply-adds from registers, and reads from memory.
// Usage: ceilings THREADS. Prints one JSON object. Build it for the host, with -march=native.

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include <sys/mman.h>

namespace {

// There must be more independent sums than latency x units, yet few enough to stay in registers.
#if defined(__AVX512F__)
constexpr int lanes = 16, chains = 24;
#elif defined(__AVX__)
constexpr int lanes = 8, chains = 12;
#elif defined(__aarch64__)
constexpr int lanes = 4, chains = 24;
#else
constexpr int lanes = 4, chains = 12;
#endif

using Vector = float __attribute__((vector_size(lanes * sizeof(float))));

/// Hides a value from the optimiser, which can then neither fold it nor drop the work that made it.
void launder(auto& value) { asm volatile("" : "+m"(value)); }

void multiply_add(long steps) {
  std::array<Vector, chains> seeds{};
  seeds.fill(Vector{} + 1.0f);
  Vector step = Vector{} + 1e-6f;  // The sums stay finite.
  launder(seeds);
  launder(step);
  const Vector factor = step;
  auto sums = seeds;
  for (long i = 0; i < steps; ++i) {
#pragma GCC unroll 32
    for (int c = 0; c < chains; ++c) sums[c] += sums[c] * factor;
  }
  seeds = sums;
  launder(seeds);
}

/// Reads several streams at once, as a matmul reads rows: one alone leaves the prefetchers half idle.
template <size_t streams>
void read(const Vector* data, size_t count) {
  std::array<Vector, streams> sums{};
  const size_t length = count / streams;
  for (size_t i = 0; i < length; ++i) {
#pragma GCC unroll 8
    for (size_t s = 0; s < streams; ++s) sums[s] += data[s * length + i];
  }
  auto result = sums;
  launder(result);
}

/// The shortest of several runs of `work(thread)` on all threads at once, in seconds.
double best_time(int threads, int runs, auto work) {
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int run = 0; run < runs; ++run) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int t = 1; t < threads; ++t) team.emplace_back(work, t);
    work(0);
    for (auto& thread : team) thread.join();
    best = std::min<std::chrono::duration<double>>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

double flops_per_second(int threads) {
  constexpr long steps = 5'000'000;
  return 2.0 * lanes * chains * steps * threads / best_time(threads, 30, [](int) { multiply_add(steps); });
}

double bytes_per_second(int threads) {
  constexpr size_t bytes = size_t{1} << 30;  // Beyond any last-level cache.
  constexpr size_t huge_page = size_t{2} << 20;
  auto* data = static_cast<Vector*>(std::aligned_alloc(huge_page, bytes));
  if (data == nullptr) return 0;
  madvise(data, bytes, MADV_HUGEPAGE);
  // A little short of a power of two, so that the streams do not share cache sets.
  const size_t share = bytes / sizeof(Vector) / threads - 1000;
  best_time(threads, 1, [&](int t) { std::fill_n(data + t * share, share, Vector{} + 1.0f); });
  const double seconds = std::min({best_time(threads, 4, [&](int t) { read<2>(data + t * share, share); }),
                                   best_time(threads, 4, [&](int t) { read<4>(data + t * share, share); }),
                                   best_time(threads, 4, [&](int t) { read<8>(data + t * share, share); })});
  std::free(data);
  return static_cast<double>(share * sizeof(Vector) * threads) / seconds;
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc == 2 ? std::atoi(argv[1]) : 0;
  if (threads < 1) {
    std::fputs("usage: ceilings THREADS\n", stderr);
    return 2;
  }
  std::printf("{\"flops_per_second\": %g, \"bytes_per_second\": %g}\n", flops_per_second(threads),
              bytes_per_second(threads));
}
