#include "calibrate/probe_program.h"

namespace fusee {

ProbeProgram::ProbeProgram(Graph graph, const CompileOptions& options)
    : executable_(compile(std::move(graph), options)) {
  std::vector<std::string> texts;
  for (const Packing& packing : executable_.program().packings) texts.push_back(packing.recipe);
  recipes_ = compile_recipes(texts, options);
}

std::vector<std::string>& ProbeProgram::packed(size_t number, const GraphCall& call) {
  std::vector<void*> sources;
  for (const size_t source : executable_.program().packings[number].sources) sources.push_back(call.inputs.at(source));
  std::vector<std::string>& results = packed_[{number, sources}];
  if (results.empty()) results = run_recipe(recipes_[number], sources, call.team, [] {});
  return results;
}

Results ProbeProgram::run(const GraphCall& call) {
  const Program& program = executable_.program();
  const std::vector<size_t> bytes = argument_bytes(program, call.sizes);
  std::vector<void*> inputs = call.inputs;
  std::vector<std::vector<char>> copies;
  for (size_t i = 0; i < inputs.size(); ++i)
    if (const char* first = static_cast<const char*>(inputs[i]); program.inputs.at(i).is_written)
      inputs[i] = copies.emplace_back(first, first + bytes[i]).data();
  for (size_t number = 0; number < recipes_.size(); ++number)
    for (std::string& part : packed(number, call)) inputs.push_back(part.data());

  Results results;
  std::vector<void*> outputs;
  for (size_t i = program.inputs.size(); i < bytes.size(); ++i)
    outputs.push_back(results.emplace_back(bytes[i] / sizeof(float)).data());
  executable_.run({call.sizes, inputs, outputs, call.team, call.call_out});
  return results;
}

}  // namespace fusee
