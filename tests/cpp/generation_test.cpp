// The engine over a model whose logits hash all that a step reads through its tables. A slot that is shared, freed or
// written at the wrong time changes the tokens.

#include <gtest/gtest.h>

#include <algorithm>
#include <thread>

#include "core/counters.h"
#include "core/error.h"
#include "generate/drafting.h"

namespace fusee::generate {
namespace {

using Kind = PoolTraits::Kind;

constexpr int64_t vocabulary = 13;
constexpr int64_t window = 5;
/// A step that reads it fails.
constexpr int64_t poison = vocabulary;

uint64_t mixed(uint64_t hash, uint64_t value) { return (hash ^ value) * 0x9e3779b97f4a7c15 + (hash >> 29); }

class HashingModel final : public Model {
 public:
  /// A `repetitive` model's logits follow from the last token alone, except at every ninth position.
  HashingModel(ModelTraits traits, bool repetitive)
      : traits_(std::move(traits)), repetitive_(repetitive), pools_(traits_.pools.size()) {}

  void resize(size_t pool, int64_t slots) override { pools_[pool].resize(slots); }

  BoundStep bind(const StepSizes& sizes) override {
    const auto planes = std::ssize(pools_);
    auto memory = std::make_shared<Memory>(Tokens(2), Tokens((2 + planes) * sizes.rows * sizes.length),
                                           Tokens((1 + planes) * sizes.rows * sizes.keys),
                                           std::vector<float>(sizes.rows * vocabulary));
    return {[this, sizes, memory] { run(sizes, *memory); },
            memory->numbers.data(),
            memory->tokens.data(),
            memory->tables.data(),
            nullptr,
            memory->logits};
  }

 private:
  struct Memory {
    Tokens numbers, tokens, tables;
    std::vector<float> logits;
  };

  void run(const StepSizes& sizes, Memory& memory) {
    const auto token = [&](size_t plane, int64_t row, int64_t i) {
      return memory.tokens[(plane * sizes.rows + row) * sizes.length + i];
    };
    const auto table = [&](size_t plane, int64_t row, int64_t key) {
      return memory.tables[(plane * sizes.rows + row) * sizes.keys + key];
    };
    for (int64_t row = 0; row < sizes.rows; ++row)
      for (size_t pool = 0; pool < pools_.size(); ++pool) {
        const bool is_state = traits_.pools[pool].kind == Kind::state;
        uint64_t entry = is_state ? pools_[pool].at(table(1 + pool, row, 0)) : 0;
        for (int64_t i = 0; i < sizes.length; ++i) {
          require(token(0, row, i) != poison, "poisoned");
          entry = mixed(mixed(is_state ? entry : 1, token(0, row, i)), token(1, row, i));
          pools_[pool].at(token(2 + pool, row, i)) = entry;
        }
      }
    const int64_t end = memory.numbers[0] + sizes.length;
    for (int64_t row = 0; row < sizes.rows; ++row) {
      uint64_t hash = 0;
      for (size_t pool = 0; pool < pools_.size(); ++pool) {
        const PoolTraits& traits = traits_.pools[pool];
        if (traits.kind == Kind::state) hash = mixed(hash, pools_[pool].at(token(2 + pool, row, sizes.length - 1)));
        for (int64_t key = traits.window > 0 ? std::max<int64_t>(end - traits.window, 0) : 0; key < end; ++key)
          if (traits.kind == Kind::keys && table(0, row, key) != 0)
            hash = mixed(hash, pools_[pool].at(table(1 + pool, row, key)));
      }
      if (repetitive_ && token(1, row, sizes.length - 1) % 9 != 0) hash = token(0, row, sizes.length - 1);
      for (int64_t each = 0; each < vocabulary; ++each)
        memory.logits[row * vocabulary + each] = static_cast<float>(mixed(mixed(hash, each), 7) >> 44) * 0x1p-18F;
    }
  }

  const ModelTraits traits_;
  const bool repetitive_;
  std::vector<std::vector<uint64_t>> pools_;
};

ModelTraits traits_with(std::vector<PoolTraits> pools) {
  return {.vocabulary = vocabulary + 1, .pools = std::move(pools), .chunk = 24};
}
const ModelTraits attending = traits_with({{Kind::keys, 1}, {Kind::keys, 1, window}});
const ModelTraits recurrent = traits_with({{Kind::keys, 1}, {Kind::state, 1}});

std::shared_ptr<Engine> engine_for(const ModelTraits& traits, const EngineLimits& limits = {},
                                   bool repetitive = false) {
  return std::make_shared<Engine>(std::make_unique<HashingModel>(traits, repetitive), traits, limits);
}

Job job_of(Tokens prompt, int64_t added) {
  const int64_t longest = std::ssize(prompt) + added;
  return {.prompts = {{std::move(prompt)}}, .rules = {.longest = longest}};
}

std::vector<Tokens> tokens_of(Engine& engine, Job job) {
  std::vector<Tokens> all;
  for (const SearchResult& result : engine.results(*engine.submit(std::move(job)))) all.push_back(result.tokens);
  return all;
}

/// On an engine that has nothing else to do, and guesses nothing.
std::vector<Tokens> alone(const ModelTraits& traits, Job job, bool repetitive = false) {
  job.most_guesses = 0;
  job.draft = nullptr;
  return tokens_of(*engine_for(traits, {}, repetitive), std::move(job));
}

Tokens random_tokens(size_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  Tokens tokens(count);
  for (int64_t& token : tokens) token = static_cast<int64_t>(random() % vocabulary);
  return tokens;
}

double growth_of(const char* name, FunctionRef<void()> work) {
  const double before = counter(name);
  work();
  return counter(name) - before;
}

void expect_no_leak(Engine& engine) {
  engine.refresh([](bool is_busy) {
    EXPECT_FALSE(is_busy);
    return true;
  });
  EXPECT_EQ(engine.pages_in_use(), 0);
}

Job random_job(std::mt19937_64& random) {
  // Few seeds, so that prompts have their starts in common.
  const uint64_t length = 1 + random() % 70;
  Tokens prompt = random_tokens(length, random() % 3);
  if (random() % 2 == 0) prompt.back() = static_cast<int64_t>(random() % vocabulary);
  Job job = job_of(prompt, static_cast<int64_t>(1 + random() % 40));
  job.most_guesses = static_cast<int64_t>(random() % 6);
  job.rules.seed = random();
  const uint64_t kind = random() % 8;
  if (kind == 0) job.rules.beams.count = 2;
  if (kind > 4) job.rules.sampling.temperature = 0.2F;
  if (kind == 5) job.rules.results_per_prompt = 2;
  return job;
}

void serve_random_jobs(Engine& engine, const ModelTraits& traits, uint64_t seed) {
  std::mt19937_64 random(seed);
  for (int round = 0; round < 15; ++round) {
    std::vector<std::pair<Job, std::shared_ptr<Engine::Request>>> open(4);
    for (auto& [job, request] : open) request = engine.submit(job = random_job(random));
    for (const auto& [job, request] : open) {
      const std::vector<Tokens> wanted = alone(traits, job, true);
      const bool cancels = job.rules.beams.count == 1 && random() % 4 == 0;
      if (cancels && random() % 2 == 0) engine.token(*request, random() % 5);
      if (cancels) engine.cancel(*request);
      const std::vector<SearchResult> results = engine.results(*request);
      ASSERT_EQ(results.size(), wanted.size());
      for (size_t i = 0; i < results.size(); ++i) {
        Tokens expected = wanted[i];
        if (cancels) expected.resize(results[i].tokens.size());
        EXPECT_EQ(results[i].tokens, expected);
      }
    }
  }
}

TEST(Generation, ServesThreadsThatSubmitCancelAndStarve) {
  for (const auto& [traits, bytes] : {std::pair(attending, 1 << 12), {attending, 1 << 16}, {recurrent, 1 << 14}}) {
    ModelTraits small = traits;
    small.context = 128;
    const auto engine = engine_for(small, {.cache_bytes = bytes / 4, .most_rows = bytes == 1 << 16 ? 3U : 64U}, true);
    const double preemptions = growth_of("generation.preemptions", [&] {
      std::vector<std::jthread> threads;
      for (uint64_t seed = 0; seed < 4; ++seed)
        threads.emplace_back([&, seed] { serve_random_jobs(*engine, small, seed); });
    });
    expect_no_leak(*engine);
    if (bytes == 1 << 16) {
      EXPECT_EQ(preemptions, 0);
    }
  }
}

TEST(Generation, ReadsStarvedRequestsAgain) {
  for (ModelTraits traits : {attending, recurrent}) {
    traits.context = 128;
    const auto engine = engine_for(traits, {.cache_bytes = 400, .may_exceed_cache = false});
    std::vector<std::shared_ptr<Engine::Request>> requests;
    const auto job = [](size_t number) { return job_of(random_tokens(30, number), 90); };
    for (size_t number = 0; number < 8; ++number) requests.push_back(engine->submit(job(number)));
    EXPECT_GT(growth_of("generation.preemptions", [&] { engine->results(*requests.back()); }), 0);
    for (size_t number = 0; number < 8; ++number)
      EXPECT_EQ(engine->results(*requests[number])[0].tokens, alone(traits, job(number))[0]);
    EXPECT_THROW(tokens_of(*engine, job_of(random_tokens(30, 0), 900)), BadInput);
    expect_no_leak(*engine);
  }
}

TEST(Generation, ReadsOnlyTheNewTokensOfALaterTurn) {
  for (const ModelTraits& traits : {attending, recurrent}) {
    const auto engine = engine_for(traits);
    Tokens chat = tokens_of(*engine, job_of(random_tokens(100, 1), 20))[0];
    chat.insert(chat.end(), {3, 1, 4, 1, 5});
    const std::vector<Tokens> wanted = alone(traits, job_of(chat, 1));
    EXPECT_EQ(growth_of("generation.read_tokens", [&] { EXPECT_EQ(tokens_of(*engine, job_of(chat, 1)), wanted); }), 6);
    // Neither the window's keys nor a state from there are left.
    chat[40] = (chat[40] + 1) % vocabulary;
    EXPECT_EQ(growth_of("generation.reused_tokens",
                        [&] { EXPECT_EQ(tokens_of(*engine, job_of(chat, 9)), alone(traits, job_of(chat, 9))); }),
              0);
  }
}

TEST(Generation, FreesThePagesBehindAWindow) {
  const auto engine = engine_for(traits_with({{Kind::keys, 1, window}}));
  const auto request = engine->submit(job_of(random_tokens(500, 1), 500));
  engine->token(*request, 400);
  EXPECT_LE(engine->pages_in_use(), 4);
}

TEST(Generation, GuessesChangeNoToken) {
  for (const bool has_assistant : {false, true})
    for (const float temperature : {0.F, 0.1F}) {
      Job job = job_of(random_tokens(20, 2), 200);
      job.most_guesses = 7;
      job.rules.sampling.temperature = temperature;
      if (has_assistant) job.draft = drafts_of(engine_for(traits_with({{Kind::keys, 1}}), {}, true));
      const std::vector<Tokens> wanted = alone(attending, job, true);
      const auto engine = engine_for(attending, {}, true);
      EXPECT_GT(growth_of("generation.accepted_tokens", [&] { EXPECT_EQ(tokens_of(*engine, job), wanted); }), 30);
      expect_no_leak(*engine);
    }
}

TEST(Generation, GuessesLittleWhereGuessesFail) {
  Job job = job_of(random_tokens(3000, 2), 300);
  job.most_guesses = 7;
  const double guessed = growth_of("generation.guessed_tokens", [&] { tokens_of(*engine_for(attending), job); });
  EXPECT_GT(guessed, 0);
  EXPECT_LT(guessed, 30);
}

TEST(Generation, AGuessThatFailsIsDropped) {
  Job job = job_of(random_tokens(9, 3), 30);
  job.most_guesses = 3;
  job.draft = [](const Tokens&, size_t) { return Tokens{poison}; };
  EXPECT_EQ(tokens_of(*engine_for(attending), job), alone(attending, job));
}

TEST(Generation, AFailingRequestFailsAlone) {
  const auto engine = engine_for(attending);
  const Job good = job_of(random_tokens(9, 3), 30);
  Job hooked = good;
  hooked.rules.hooks.see_tokens = [](auto) { fail<Unsupported>("refused"); };
  const auto requests = {engine->submit(good), engine->submit(job_of({poison}, 5)), engine->submit(hooked)};
  EXPECT_EQ(engine->results(*requests.begin()[0])[0].tokens, alone(attending, good)[0]);
  EXPECT_THROW(engine->results(*requests.begin()[1]), Error);
  EXPECT_THROW(engine->token(*requests.begin()[2], 1), Unsupported);
  EXPECT_THROW(engine->submit(job_of({poison + 1}, 5)), IndexOutOfRange);
  EXPECT_THROW(engine->submit(job_of({}, 5)), BadInput);
  expect_no_leak(*engine);
}

}  // namespace
}  // namespace fusee::generate
