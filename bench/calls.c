// Calls a `.fusee` file through the C interface, and times each call here. The benchmark loads this with ctypes.

#include <fusee/fusee.h>
#include <stdio.h>
#include <stdlib.h>

#include "callers.h"

enum { most_tensors = 256 };

typedef struct {
  const char* name;
  DLTensor tensor;
} Named;

static FuseeSession* session;
static Named inputs[most_tensors], outputs[most_tensors];
static size_t input_count, output_count;

/// `data` has each input's elements, in the model's order. Returns the number of outputs.
int load(const char* path, int threads, void** data) {
  FuseeModel* model;
  check(fusee_model_load(path, NULL, &model));
  check(fusee_session_create(model, &session));
  check(fusee_session_set_threads(session, threads));
  input_count = fusee_model_input_count(model);
  output_count = fusee_model_output_count(model);
  if (input_count > most_tensors || output_count > most_tensors) abort();
  for (size_t i = 0; i < input_count; ++i) {
    check(fusee_model_input(model, i, &inputs[i].name, &inputs[i].tensor));
    inputs[i].tensor.data = data[i];
  }
  for (size_t i = 0; i < output_count; ++i) check(fusee_model_output(model, i, &outputs[i].name, NULL));
  return (int)output_count;
}

/// The seconds of one whole request: setting the inputs, the run, and getting the outputs.
double timed_call(void) {
  const double start = now();
  for (size_t i = 0; i < input_count; ++i) check(fusee_session_set_input(session, inputs[i].name, &inputs[i].tensor));
  check(fusee_session_run(session));
  for (size_t i = 0; i < output_count; ++i) check(fusee_session_output(session, outputs[i].name, &outputs[i].tensor));
  return now() - start;
}

/// An output of the last call, and its size in bytes.
const void* output(int index, size_t* bytes) {
  const DLTensor* tensor = &outputs[index].tensor;
  *bytes = tensor->dtype.bits / 8;
  for (int d = 0; d < tensor->ndim; ++d) *bytes *= (size_t)tensor->shape[d];
  return (const char*)tensor->data + tensor->byte_offset;
}
