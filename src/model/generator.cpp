#include "model/generator.h"

#include <cstring>
#include <numeric>
#include <random>

#include "core/error.h"
#include "model/session.h"
#include "runtime/places.h"
#include "runtime/strided.h"

namespace fusee {
namespace {

using generate::PoolTraits;

constexpr size_t cache_line = 64;

const Generation& generation_of(const Model& model) {
  const std::optional<Generation>& generation = model.description().generation;
  require<Unsupported>(generation.has_value(),
                       "fusee: this file was not made for generation. Export the model with task=\"generate\".");
  return *generation;
}

/// The file's step, over pools in the host's memory.
class FileSteps final : public generate::Model {
 public:
  FileSteps(const fusee::Model& model, int threads)
      : model_(model),
        generation_(generation_of(model)),
        threads_(checked_threads(threads)),
        memory_(generation_.traits.pools.size()),
        inputs_(model.interface().inputs.size()) {}

  void resize(size_t pool, int64_t slots) override {
    const std::vector<uint32_t>& counts = generation_.tensor_counts;
    const size_t first = std::accumulate(counts.data(), counts.data() + pool, Generation::first_pool_input);
    const bool has_heads = generation_.traits.pools[pool].kind != PoolTraits::Kind::state;
    std::vector<TensorView> views;
    size_t bytes = 0;
    for (const Port& port : std::span(model_.interface().inputs).subspan(first, counts[pool])) {
      std::vector<int64_t> sizes;
      for (const Sym& size : port.type.sizes) sizes.push_back(size.is_constant() ? size.constant() : slots);
      require(checked_bytes(port.type.dtype, sizes).has_value(), "fusee: a pool of {} slots is too large.", slots);
      views.push_back(row_major_view(nullptr, port.type.dtype, std::move(sizes)));
      bytes += padded(static_cast<int64_t>(views.back().bytes()), cache_line);
    }
    Pages memory(bytes);
    std::byte* place = memory.data();
    for (size_t i = 0; i < views.size(); ++i) {
      views[i].data = std::exchange(place, place + padded(static_cast<int64_t>(views[i].bytes()), cache_line));
      const std::optional<TensorView> old = std::exchange(inputs_[first + i], views[i]);
      const size_t heads = has_heads ? views[i].sizes[0] : 1;
      for (size_t head = 0; old && head < heads; ++head)
        std::memcpy(views[i].data + views[i].bytes() / heads * head, old->data + old->bytes() / heads * head,
                    old->bytes() / heads);
    }
    memory_[pool] = std::move(memory);
  }

  generate::BoundStep bind(const generate::StepSizes& sizes) override {
    const auto planes = std::ssize(memory_);
    const std::vector<int64_t> shapes[] = {
        {2}, {2 + planes, sizes.rows, sizes.length}, {1 + planes, sizes.rows, sizes.keys}};
    const auto bound = std::make_shared<Bound>();
    for (size_t i = 0; i < Generation::first_pool_input; ++i) {
      bound->integers[i].resize(*checked_bytes(DType::u8, shapes[i]));
      inputs_[i] = row_major_view(bound->integers[i].data(), DType::i64, shapes[i]);
    }
    bound->logits.resize(sizes.rows * model_.interface().outputs[0].type.sizes[1].constant());
    bound->call = model_.plan(inputs_);
    return {[this, bound] { run(*bound); },
            bound->integers[0].data(),
            bound->integers[1].data(),
            bound->integers[2].data(),
            nullptr,
            bound->logits};
  }

 private:
  struct Bound {
    std::vector<int64_t> integers[Generation::first_pool_input];
    std::vector<float> logits;
    PlannedCall call;
  };

  void run(Bound& bound) {
    model_.run(bound.call, state_, {.threads = threads_}, [&](std::vector<TensorView>& outputs) {
      require<BadFile>(outputs[0].bytes() == std::span(bound.logits).size_bytes(),
                       "fusee: the file's logits are malformed.");
      outputs[0].data = reinterpret_cast<std::byte*>(bound.logits.data());
    });
  }

  const fusee::Model& model_;
  const Generation& generation_;
  const int threads_;
  State state_ = model_.new_state();
  /// For each pool.
  std::vector<Pages> memory_;
  std::vector<std::optional<TensorView>> inputs_;
};

}  // namespace

Generator::Generator(std::shared_ptr<const Model> model, int threads, const generate::EngineLimits& limits)
    : model_(std::move(model)),
      engine_(std::make_unique<FileSteps>(*model_, threads), generation_of(*model_).traits, limits) {}

generate::Job Generator::job_for(generate::Tokens prompt, std::span<const generate::NamedSetting> settings) const {
  require<BadInput>(!prompt.empty(), "fusee: the prompt is empty.");
  std::vector<generate::NamedSetting> all = generation_of(*model_).settings;
  all.insert(all.end(), settings.begin(), settings.end());
  generate::Settings merged = settings_from(all);
  if (merged.do_sample && !merged.seed) merged.seed = std::random_device()();
  generate::Job job = generate::job_for(merged, {}, {{std::move(prompt)}}, engine_.traits().context);
  fit_to_context(job, engine_.traits());
  return job;
}

}  // namespace fusee
