// `chat MODEL` goes through the engine's C interface, rightly and wrongly, and prints a line for each call.

#include <fusee/fusee.h>
#include <stdio.h>

static void show(const char* what, FuseeStatus status) {
  printf("%s: %d %s\n", what, status, status == FUSEE_OK ? "" : fusee_last_error());
}

static void only_the_length(void* data, const int64_t* tokens, size_t count, uint8_t* allowed, size_t vocabulary) {
  (void)tokens;
  for (size_t token = 0; token < vocabulary; ++token) allowed[token] = token == count + *(size_t*)data;
}

int main(int count, char** words) {
  FuseeModel* model;
  FuseeEngine* engine;
  FuseeSettings* settings;
  FuseeRequest *masked, *cancelled, *refused;
  FuseeReply reply;
  const int64_t prompt[] = {7, 45, 3, 1 << 20};
  const double three = 3, half = 0.5, on = 1;
  size_t offset = 10, size;
  int64_t token;
  if (count != 2 || fusee_model_load(words[1], NULL, &model) != FUSEE_OK) return 1;
  const char* task = fusee_model_attachment(model, "task.json", &size);
  if (task != NULL) printf("task: %.*s\n", (int)size, task);
  show("threads", fusee_engine_create(model, -1, 0, &engine));
  show("create", fusee_engine_create(model, 1, 0, &engine));
  fusee_model_free(model);
  if (engine == NULL || fusee_settings_create(&settings) != FUSEE_OK) return 0;

  show("name", fusee_settings_set(settings, "temprature", &half, 1));
  show("fraction", fusee_settings_set(settings, "max_new_tokens", &half, 1));
  show("empty", fusee_engine_submit(engine, NULL, 0, NULL, &refused));
  show("range", fusee_engine_submit(engine, prompt, 4, NULL, &refused));
  fusee_settings_set(settings, "max_new_tokens", &three, 1);
  fusee_settings_set(settings, "log_probabilities", &on, 1);
  fusee_settings_set_mask(settings, only_the_length, &offset);
  fusee_engine_submit(engine, prompt, 3, settings, &masked);
  fusee_engine_submit(engine, prompt, 2, NULL, &cancelled);
  fusee_settings_free(settings);
  fusee_engine_free(engine);

  fusee_request_cancel(cancelled);
  if (fusee_request_next(cancelled, &token) == FUSEE_OK) printf("cancelled: %d\n", (int)token);
  show("index", fusee_request_reply(masked, 1, &reply));
  if (fusee_request_reply(masked, 0, &reply) == FUSEE_OK)
    printf("masked: %d %d %d %d\n", (int)reply.count, (int)reply.tokens[0], (int)reply.tokens[2],
           reply.log_probabilities[2] < 0);
  fusee_request_free(masked);
  fusee_request_free(cancelled);
  return 0;
}
