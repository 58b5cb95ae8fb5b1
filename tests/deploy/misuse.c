// `misuse MODEL` goes through the C interface, rightly and wrongly, and prints a line for each call. The model takes
// `x` as f32[any, 2], adds 1 to its buffer `count`, and gives `shipped::scale(x, count)`. Its file is emptied once
// loaded.

#include <fusee/fusee.h>
#include <stdio.h>
#include <unistd.h>

static void show(const char* what, FuseeStatus status) {
  printf("%s: %d %s\n", what, status, status == FUSEE_OK ? "" : fusee_last_error());
}

static const char* scale(const struct FuseeTensor* arguments, const struct FuseeTensor* results) {
  const float* x = arguments[0].data;
  if (x[0] < 0) return "it is negative";
  for (int64_t i = 0; i < results[0].sizes[0] * 2; ++i)
    ((float*)results[0].data)[i] = x[i] * *(float*)arguments[1].data;
  return NULL;
}

static void run(const char* what, FuseeSession* session, DLTensor* y) {
  if (fusee_session_run(session) != FUSEE_OK || fusee_session_output(session, "output", y) != FUSEE_OK) return;
  const float* values = y->data;
  printf("%s: %g %g %g %g\n", what, values[0], values[1], values[2], values[3]);
}

int main(int count, char** words) {
  FuseeOptions* options;
  FuseeModel* model;
  FuseeSession* session;
  if (count != 2 || fusee_options_create(&options) != FUSEE_OK) return 1;
  show("no path", fusee_model_load(NULL, NULL, &model));
  show("no file", fusee_model_load("missing.fusee", NULL, &model));
  show("no kernel", fusee_model_load(words[1], options, &model));
  fusee_options_add_kernel(options, "shipped::scale.out", scale);
  show("no options", fusee_options_set_share(NULL, 1));
  show("load", fusee_model_load(words[1], options, &model));
  fusee_options_free(options);
  if (truncate(words[1], 0) != 0) return 1;

  const char* name;
  DLTensor y;
  fusee_model_input(model, 0, &name, &y);
  printf("input: %s %d %d of %zu\n", name, (int)y.shape[0], (int)y.shape[1], fusee_model_input_count(model));
  show("no such index", fusee_model_output(model, 1, &name, NULL));
  fusee_session_create(model, &session);
  fusee_model_free(model);
  printf("threads: %d\n", fusee_session_threads(session));
  show("no threads", fusee_session_set_threads(session, -1));
  show("early output", fusee_session_output(session, "output", &y));
  show("no input", fusee_session_run(session));

  float values[] = {0, 1, 2, 3, 4};
  int64_t shape[] = {2, 2};
  int64_t strides[] = {1, 2};
  DLTensor x = {values, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, strides, sizeof(float)};
  show("no such input", fusee_session_set_input(session, "z", &x));
  fusee_session_set_input(session, "x", &x);
  run("strided", session, &y);
  fusee_session_set_input(session, "x", &y);
  run("fed back", session, &y);
  fusee_session_reset(session);
  fusee_session_set_input(session, "x", &x);
  run("reset", session, &y);
  values[1] = -1;
  show("failing kernel", fusee_session_run(session));
  x.device.device_type = kDLCUDA;
  show("on a GPU", fusee_session_set_input(session, "x", &x));
  fusee_session_free(session);
  return 0;
}
