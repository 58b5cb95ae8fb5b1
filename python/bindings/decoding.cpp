// The loop of `fusee.generate`, which goes from token to token without Python.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"
#include "bound_call.h"
#include "runtime/decoder.h"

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

}  // namespace

void bind_decoding(nb::module_& module) {
  nb::class_<Sampling>(module, "Sampling")
      .def(nb::init<float, float, int64_t, float, float>(), nb::arg("repetition_penalty"), nb::arg("temperature"),
           nb::arg("top_k"), nb::arg("top_p"), nb::arg("min_p"));
  nb::class_<TokenRule>(module, "TokenRule")
      .def(nb::init<std::vector<int64_t>, int64_t, int64_t, bool>(), nb::arg("tokens"), nb::arg("from_length"),
           nb::arg("until_length"), nb::arg("is_forced") = false);
  nb::class_<Decoder>(module, "Decoder")
      .def(nb::init<>())
      .def_rw("sampling", &Decoder::sampling)
      .def_rw("stop_tokens", &Decoder::stop_tokens)
      .def_rw("rules", &Decoder::rules)
      .def_rw("padding", &Decoder::padding, nb::arg("token").none())
      .def_rw("longest", &Decoder::longest)
      .def_rw("sequences", &Decoder::sequences)
      .def_rw("starts", &Decoder::starts)
      .def("seed", [](Decoder& decoder, uint64_t seed) { decoder.random.seed(seed); })
      .def("decode", decode, nb::arg("prepare"), nb::arg("first_logits"), nb::arg("vocabulary"), nb::arg("next"),
           nb::arg("observe").none(), nb::arg("pause"));
}

}  // namespace fusee
