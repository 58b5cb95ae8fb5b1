// `invert MODEL RE IM...` passes the pairs as `z`, a vector of c64, and prints the parts of the complex vector
// `output`.

#include <fusee/fusee.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char** words) {
  static float parts[256];
  FuseeModel* model;
  FuseeSession* session;
  if (count < 2 || count > 256 || fusee_model_load(words[1], NULL, &model) || fusee_session_create(model, &session))
    return 1;
  for (int i = 2; i < count; ++i) parts[i - 2] = strtof(words[i], NULL);
  int64_t length = (count - 2) / 2;
  DLTensor tensor = {parts, {kDLCPU, 0}, 1, {kDLComplex, 64, 1}, &length, NULL, 0};
  if (fusee_session_set_input(session, "z", &tensor) || fusee_session_run(session) ||
      fusee_session_output(session, "output", &tensor))
    return 1;
  if (tensor.ndim != 1 || tensor.dtype.code != kDLComplex || tensor.dtype.bits != 128) return 2;
  for (int64_t i = 0; i < 2 * tensor.shape[0]; ++i) printf("%.17g ", ((double*)tensor.data)[i]);
  return 0;
}
