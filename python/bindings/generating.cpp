// The generation engine, over a model whose steps Python compiles. It goes from token to token without Python.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "bound_call.h"
#include "generate/drafting.h"
#include "held_object.h"
#include "named_settings.h"
#include "pytorch.h"

namespace nb = nanobind;

namespace fusee::generate {
namespace {

/// A Python function that native code may copy, call and drop without the GIL.
template <class Result, class... Arguments>
std::function<Result(Arguments...)> calling(nb::handle function) {
  if (function.is_none()) return nullptr;
  return [owner = hold(nb::borrow(function))](Arguments... arguments) {
    const WithGil locked;
    const nb::object result = held(owner)(arguments...);
    if constexpr (!std::is_void_v<Result>) return nb::cast<Result>(result);
  };
}

/// Python gets the sequences as the bytes of a matrix, and the scores as a view that is valid during the call.
nb::bytearray as_matrix(Hooks::Sequences sequences) {
  Tokens all;
  for (const Tokens& sequence : sequences) all.insert(all.end(), sequence.begin(), sequence.end());
  return nb::bytearray(all.data(), std::span(all).size_bytes());
}

std::function<void(Hooks::Sequences, Scores)> hook_on_scores(nb::handle function) {
  if (function.is_none()) return nullptr;
  return [owner = hold(nb::borrow(function))](Hooks::Sequences sequences, Scores scores) {
    const WithGil locked;
    const nb::object view = nb::steal(PyMemoryView_FromMemory(
        reinterpret_cast<char*>(scores.data()), static_cast<Py_ssize_t>(scores.size_bytes()), PyBUF_WRITE));
    held(owner)(sequences.size(), as_matrix(sequences), view);
  };
}

void set_hooks(Job& job, nb::handle given) {
  Hooks& hooks = job.rules.hooks;
  hooks.see_logits = hook_on_scores(given.attr("see_logits"));
  hooks.process_scores = hook_on_scores(given.attr("process_scores"));
  hooks.allowed_tokens = calling<Tokens, size_t, const Tokens&>(given.attr("allowed_tokens"));
  if (const auto see = calling<void, const Tokens&>(given.attr("see_tokens")))
    hooks.see_tokens = [see](Hooks::Sequences sequences) {
      Tokens column;
      for (const Tokens& sequence : sequences) column.push_back(sequence.back());
      see(column);
    };
  if (const nb::object ends = given.attr("ends"); !ends.is_none())
    hooks.ends = [owner = hold(ends)](Hooks::Sequences sequences) {
      const WithGil locked;
      return nb::cast<std::vector<bool>>(held(owner)(sequences.size(), as_matrix(sequences)));
    };
}

/// `mask` gets a sequence's last token, or None at the start, and gives a byte for each token of the vocabulary.
void set_mask(Job& job, nb::object mask) {
  job.rules.hooks.allowed_tokens = [owner = hold(std::move(mask)), start = job.prompts.at(0).tokens.size()](
                                       size_t, const Tokens& sequence) {
    const WithGil locked;
    const auto bytes =
        nb::cast<nb::bytes>(held(owner)(sequence.size() > start ? std::optional(sequence.back()) : std::nullopt));
    return tokens_in_mask({static_cast<const uint8_t*>(bytes.data()), bytes.size()});
  };
}

class PythonModel final : public Model {
 public:
  explicit PythonModel(nb::object model) : model_(hold(std::move(model))) {}

  void resize(size_t pool, int64_t slots) override {
    call("resize", [](nb::handle) {}, pool, slots);
  }

  BoundStep bind(const StepSizes& sizes) override {
    BoundStep step;
    call(
        "bind", [&](nb::handle bound) { step = step_from(bound); }, sizes.rows, sizes.length, sizes.keys, sizes.sources,
        sizes.is_embedded);
    return step;
  }

 private:
  /// From what runs it, its four arguments, its logits, and what else has to stay alive.
  static BoundStep step_from(nb::handle bound) {
    const auto integers = [&](int i) { return static_cast<int64_t*>(PyTorch::address(bound[i])); };
    const nb::object logits = bound[5];
    BoundStep step{.numbers = integers(1),
                   .tokens = integers(2),
                   .tables = integers(3),
                   .sources = integers(4),
                   .logits = {static_cast<float*>(PyTorch::address(logits)), nb::cast<size_t>(logits.attr("numel")())}};
    const BoundCall* native = nullptr;
    step.run = [owner = hold(nb::borrow(bound)), run = nb::try_cast(bound[0], native)
                                                           ? std::function<void()>([native] { native->run(); })
                                                           : calling<void>(bound[0])] { run(); };
    return step;
  }

  /// Ctrl-C during a compile is no fault of the requests in the step.
  template <class... Arguments>
  void call(const char* method, FunctionRef<void(nb::handle)> take, Arguments... arguments) {
    const WithGil locked;
    try {
      take(held(model_).attr(method)(arguments...));
    } catch (const nb::python_error& error) {
      if (error.matches(PyExc_Exception)) throw;
      rethrow_as_interrupt();
    }
  }

  std::shared_ptr<void> model_;
};

void bind_traits(nb::module_& module) {
  nb::enum_<PoolTraits::Kind>(module, "PoolKind")
      .value("KEYS", PoolTraits::Kind::keys)
      .value("STATE", PoolTraits::Kind::state)
      .value("SOURCE", PoolTraits::Kind::source);
  nb::class_<PoolTraits>(module, "PoolTraits").def(nb::init<PoolTraits::Kind, int64_t, int64_t>());
  nb::class_<RopeTraits>(module, "RopeTraits").def(nb::init<int64_t, bool, int64_t>());
  nb::class_<ModelTraits>(module, "ModelTraits")
      .def(nb::init<int64_t, int64_t, std::vector<PoolTraits>, RopeTraits, bool, bool, int64_t>(),
           nb::arg("vocabulary"), nb::arg("context"), nb::arg("pools"), nb::arg("rope"), nb::arg("ignores_padding"),
           nb::arg("ends_with_queries"), nb::arg("most_keys"))
      .def_rw("chunk", &ModelTraits::chunk);
  nb::class_<EngineLimits>(module, "EngineLimits")
      .def(nb::init<>())
      .def_rw("cache_bytes", &EngineLimits::cache_bytes)
      .def_rw("may_exceed_cache", &EngineLimits::may_exceed_cache)
      .def_rw("most_kept", &EngineLimits::most_kept)
      .def_rw("most_rows", &EngineLimits::most_rows);
}

void bind_jobs(nb::module_& module) {
  nb::class_<StoppingCriteria>(module, "StoppingCriteria")
      .def(nb::init<std::optional<int64_t>, bool, bool>(), nb::arg("max_length").none(), nb::arg("replace_eos"),
           nb::arg("have_eos"));
  nb::class_<Job>(module, "Job")
      .def("__init__",
           [](Job* self, nb::handle settings, const StoppingCriteria& criteria, std::vector<Tokens> tokens,
              std::vector<std::vector<bool>> masks, int64_t most_positions) {
             std::vector<Prompt> prompts;
             for (size_t i = 0; i < tokens.size(); ++i)
               prompts.push_back({std::move(tokens[i]), std::move(masks.at(i))});
             new (self)
                 Job(job_for(settings_from(named_settings_in(settings)), criteria, std::move(prompts), most_positions));
           })
      .def_prop_ro("longest", [](const Job& job) { return job.rules.longest; })
      .def_rw("shares_prefixes", &Job::shares_prefixes)
      .def("set_seed", [](Job& job, uint64_t seed) { job.rules.seed = seed; })
      .def("skip_padding_in_penalty", skip_padding_in_penalty)
      .def("set_hooks", set_hooks)
      .def("set_source",
           [](Job& job, size_t prompt, std::vector<bool> mask, nb::handle encode) {
             const auto run = calling<void, const Tokens&>(encode);
             job.prompts.at(prompt).source = {std::move(mask),
                                              [run](auto slots) { run({slots.begin(), slots.end()}); }};
           })
      .def("set_embeddings",
           [](Job& job, size_t prompt, nb::handle embed) {
             job.prompts.at(prompt).embed = calling<void, size_t, size_t>(embed);
           })
      .def("set_mask", set_mask)
      .def("draft_with",
           [](Job& job, std::shared_ptr<Engine> assistant) { job.draft = drafts_of(std::move(assistant)); })
      .def("fit_to_context", [](Job& job, const Engine& engine) { fit_to_context(job, engine.traits()); });
  nb::class_<SearchResult>(module, "SearchResult")
      .def_ro("tokens", &SearchResult::tokens)
      .def_prop_ro("added",
                   [](const SearchResult& result) { return Tokens(result.added().begin(), result.added().end()); })
      .def_ro("log_probabilities", &SearchResult::log_probabilities)
      .def_ro("alternatives", &SearchResult::alternatives)
      .def_ro("score", &SearchResult::score)
      .def_ro("rows", &SearchResult::rows);
}

void bind_engine(nb::module_& module) {
  using Unlocked = nb::call_guard<WithoutGil>;
  const nb::class_<Engine::Request> request_class(module, "EngineRequest");
  nb::class_<Engine>(module, "Engine")
      .def("__init__",
           [](Engine* self, nb::object model, ModelTraits traits, const EngineLimits& limits) {
             new (self) Engine(std::make_unique<PythonModel>(std::move(model)), std::move(traits), limits);
           })
      .def("submit", &Engine::submit)
      .def("cancel", &Engine::cancel)
      .def("token", &Engine::token, Unlocked())
      .def("results", &Engine::results, Unlocked())
      .def("advance", &Engine::advance, Unlocked())
      .def("progress", &Engine::progress)
      .def("pages_in_use", &Engine::pages_in_use, Unlocked())
      .def("refresh", [](Engine& engine, nb::handle change) {
        const auto has_changed = calling<bool, bool>(change);
        const WithoutGil unlocked;
        engine.refresh(has_changed);
      });
}

}  // namespace
}  // namespace fusee::generate

void fusee::bind_generating(nb::module_& module) {
  generate::bind_traits(module);
  generate::bind_engine(module);
  generate::bind_jobs(module);
}
