// `load MODEL THREADS CALLS` has each thread load the model, and call both that and a mapped one which they share. The
// model takes `x` as f32[any, 8]. It prints the resident kB after a tenth of the calls, and after all.

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <fusee/fusee.hpp>
#include <thread>

namespace {

std::vector<float> call(fusee::Session& session, int64_t rows) {
  std::vector<float> x(rows * 8);
  for (size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(i % 7);
  int64_t shape[] = {rows, 8};
  session.set_input("x", {x.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, nullptr, 0});
  session.run();
  const DLTensor y = session.output("output");
  const auto* first = static_cast<const float*>(y.data);
  return {first, first + y.shape[0] * y.shape[1]};
}

void print_resident() {
  long pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  std::printf("%ld\n", pages * 4);
}

}  // namespace

int main(int, char** words) {
  const int calls = std::atoi(words[3]);
  fusee::Options mapped;
  mapped.set_share(true);
  const fusee::Model shared(words[1], mapped);
  constexpr int most_rows = 200;
  std::vector<std::vector<float>> expected;
  fusee::Session alone(shared);
  alone.set_threads(1);
  for (int rows = 1; rows <= most_rows; ++rows) expected.push_back(call(alone, rows));

  std::vector<std::thread> threads;
  for (int number = 0; number < std::atoi(words[2]); ++number)
    threads.emplace_back([&, number] {
      const fusee::Model own(words[1]);
      fusee::Session lasting(shared);
      lasting.set_threads(2);
      for (int i = 1; i <= calls; ++i) {
        const int rows = (i * 37 + number) % most_rows + 1;
        if (call(lasting, rows) != expected[rows - 1]) std::abort();
        if (i % 100 == 0) {
          fusee::Session brief(own);
          if (call(brief, rows) != expected[rows - 1]) std::abort();
        }
        if (number == 0 && (i == calls / 10 || i == calls)) print_resident();
      }
    });
  for (std::thread& thread : threads) thread.join();
}
