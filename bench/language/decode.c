// `decode MODEL THREADS STEPS TOKEN...` generates twice, without speculation or kept prefixes. It prints the clock at
// the first token, the second reply's tokens a second, and its peak memory in KiB.

#include <fusee/fusee.h>
#include <stdio.h>
#include <stdlib.h>

#include "../callers.h"

// `getrusage` would count the parent's memory from before the exec.
static long peak_kibibytes(void) {
  char line[256];
  long peak = 0;
  FILE* status = fopen("/proc/self/status", "r");
  if (status == NULL) abort();
  while (peak == 0 && fgets(line, sizeof line, status) != NULL) sscanf(line, "VmHWM: %ld", &peak);
  fclose(status);
  return peak;
}

int main(int count, char** words) {
  const int steps = atoi(words[3]);
  const double length = steps + 1, off = 0;
  int64_t prompt[count - 4];
  for (int i = 4; i < count; ++i) prompt[i - 4] = atoll(words[i]);
  FuseeModel* model;
  FuseeEngine* engine;
  FuseeSettings* settings;
  check(fusee_model_load(words[1], NULL, &model));
  check(fusee_engine_create(model, atoi(words[2]), 0, &engine));
  check(fusee_settings_create(&settings));
  check(fusee_settings_set(settings, "max_new_tokens", &length, 1));
  check(fusee_settings_set(settings, "eos_token_id", NULL, 0));
  check(fusee_settings_set(settings, "prompt_lookup_num_tokens", &off, 1));
  check(fusee_settings_set(settings, "share_prefixes", &off, 1));
  double firsts[2];
  for (int turn = 0; turn < 2; ++turn) {
    FuseeRequest* request;
    int64_t token;
    check(fusee_engine_submit(engine, prompt, count - 4, settings, &request));
    check(fusee_request_next(request, &token));
    firsts[turn] = now();
    for (int step = 0; step < steps; ++step) check(fusee_request_next(request, &token));
    fusee_request_free(request);
  }
  const double rate = steps / (now() - firsts[1]);
  printf("%.6f %.3f %ld\n", firsts[0], rate, peak_kibibytes());
  return 0;
}
