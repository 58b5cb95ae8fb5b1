// The loop of `fusee.generate`, which goes from token to token without Python.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"
#include "bound_call.h"
#include "core/error.h"
#include "generate/generation_settings.h"

namespace nb = nanobind;

namespace fusee {
namespace {

/// Starts from `first_logits`. If a second token is needed, `prepare` gives a BoundCall that reads `next`, and the
/// address at which that leaves its logits. All are in the host's memory. `observe`, unless it is None, is told each
/// step's tokens, and returns the rows that are to end there. Returns true if it has paused, with the sequences `pause`
/// tokens long, and false if they have ended.
bool decode(Decoder& decoder, const nb::callable& prepare, uintptr_t first_logits, size_t vocabulary, uintptr_t next,
            const nb::object& observe, size_t pause) {
  const size_t rows = decoder.sequences.size();
  std::span logits(reinterpret_cast<float*>(first_logits), rows * vocabulary);
  nb::object prepared;
  for (const BoundCall* step = nullptr;;) {
    bool goes_on = false;
    {
      const nb::gil_scoped_release unlocked;
      if (step != nullptr) step->run();
      goes_on = decoder.extend(logits, {reinterpret_cast<int64_t*>(next), rows});
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (!observe.is_none()) {
      std::vector<int64_t> tokens;
      for (const std::vector<int64_t>& sequence : decoder.sequences) tokens.push_back(sequence.back());
      for (size_t row : nb::cast<std::vector<size_t>>(observe(tokens))) decoder.has_ended.at(row) = true;
    }
    if (!goes_on || std::ranges::count(decoder.has_ended, false) == 0) return false;
    if (decoder.sequences[0].size() == pause) return true;
    if (step != nullptr) continue;
    prepared = prepare();
    step = nb::cast<const BoundCall*>(prepared[0]);
    logits = {reinterpret_cast<float*>(nb::cast<uintptr_t>(prepared[1])), logits.size()};
  }
}

GenerationSettings settings_from(const nb::dict& values) {
  const auto read = [&](const char* name, auto& setting) {
    require<BadInput>(nb::try_cast(values[name], setting), "fusee.generate: {} cannot be {}.", name,
                      nb::repr(values[name]).c_str());
  };
  GenerationSettings settings{.do_sample = static_cast<bool>(nb::bool_(nb::object(values["do_sample"])))};
  read("max_new_tokens", settings.max_new_tokens);
  if (!settings.max_new_tokens) read("max_length", settings.max_length);
  read("min_new_tokens", settings.min_new_tokens);
  read("min_length", settings.min_length);
  read("eos_token_id", settings.eos_token_id);
  read("pad_token_id", settings.pad_token_id);
  read("forced_bos_token_id", settings.forced_bos_token_id);
  read("forced_eos_token_id", settings.forced_eos_token_id);
  read("suppress_tokens", settings.suppress_tokens);
  read("begin_suppress_tokens", settings.begin_suppress_tokens);
  read("repetition_penalty", settings.repetition_penalty);
  if (!settings.do_sample) return settings;
  read("temperature", settings.temperature);
  read("top_k", settings.top_k);
  read("top_p", settings.top_p);
  read("min_p", settings.min_p);
  return settings;
}

}  // namespace

void bind_decoding(nb::module_& module) {
  nb::class_<StoppingCriteria>(module, "StoppingCriteria")
      .def(nb::init<std::optional<int64_t>, bool, bool>(), nb::arg("max_length").none(), nb::arg("replace_eos"),
           nb::arg("have_eos"));
  module.def("decoder_for", [](const nb::dict& values, const StoppingCriteria& criteria,
                               std::vector<std::vector<int64_t>> prompts, int64_t most_positions) {
    return decoder_for(settings_from(values), criteria, std::move(prompts), most_positions);
  });
  nb::class_<Decoder>(module, "Decoder")
      .def_ro("longest", &Decoder::longest)
      .def_ro("sequences", &Decoder::sequences)
      .def_rw("starts", &Decoder::starts)
      .def("seed", [](Decoder& decoder, uint64_t seed) { decoder.random.seed(seed); })
      .def("decode", decode, nb::arg("prepare"), nb::arg("first_logits"), nb::arg("vocabulary"), nb::arg("next"),
           nb::arg("observe").none(), nb::arg("pause"));
}

}  // namespace fusee
