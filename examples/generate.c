// `generate MODEL COUNT TOKEN...` prints up to COUNT tokens that follow the given ones. Make the file with
//   fusee.export(model, path="model.fusee", task="generate", quantize="int4")

#include <fusee/fusee.h>
#include <stdio.h>
#include <stdlib.h>

static void check(FuseeStatus status) {
  if (status == FUSEE_OK) return;
  fprintf(stderr, "%s\n", fusee_last_error());
  exit(status);
}

int main(int count, char** words) {
  if (count < 4) {
    fprintf(stderr, "usage: %s MODEL COUNT TOKEN...\n", words[0]);
    return FUSEE_MISUSE;
  }
  const double most = strtod(words[2], NULL);
  const size_t length = count - 3;
  int64_t* prompt = malloc(length * sizeof *prompt);
  if (prompt == NULL) return FUSEE_FAILED;
  for (size_t i = 0; i < length; ++i) prompt[i] = strtoll(words[3 + i], NULL, 10);

  FuseeModel* model;
  FuseeEngine* engine;
  FuseeSettings* settings;
  FuseeRequest* request;
  check(fusee_model_load(words[1], NULL, &model));
  check(fusee_engine_create(model, 0, 0, &engine));
  check(fusee_settings_create(&settings));
  check(fusee_settings_set(settings, "max_new_tokens", &most, 1));
  check(fusee_engine_submit(engine, prompt, length, settings, &request));
  for (int64_t token; check(fusee_request_next(request, &token)), token != FUSEE_END;) {
    printf("%lld\n", (long long)token);
    fflush(stdout);
  }

  fusee_request_free(request);
  fusee_settings_free(settings);
  fusee_engine_free(engine);
  fusee_model_free(model);
  free(prompt);
  return 0;
}
