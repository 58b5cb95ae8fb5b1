// `start MODEL THREADS SHARE INPUT...` reads each input's raw elements, and prints the clock at the first result and
// the seconds of a steady call. Then it waits for the end of its standard input.

#include <fusee/fusee.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "../callers.h"

static void* contents_of(const char* path) {
  struct stat status;
  FILE* file = fopen(path, "rb");
  if (file == NULL || stat(path, &status) != 0) abort();
  void* bytes = malloc(status.st_size);
  if (fread(bytes, status.st_size, 1, file) != 1) abort();
  fclose(file);
  return bytes;
}

int main(int count, char** words) {
  FuseeOptions* options;
  FuseeModel* model;
  FuseeSession* session;
  check(fusee_options_create(&options));
  check(fusee_options_set_share(options, atoi(words[3])));
  check(fusee_model_load(words[1], options, &model));
  check(fusee_session_create(model, &session));
  check(fusee_session_set_threads(session, atoi(words[2])));
  for (int i = 4; i < count; ++i) {
    const char* name;
    DLTensor input;
    check(fusee_model_input(model, i - 4, &name, &input));
    input.data = contents_of(words[i]);
    check(fusee_session_set_input(session, name, &input));
  }
  check(fusee_session_run(session));
  const double first = now();
  check(fusee_session_run(session));
  const double second = now();
  check(fusee_session_run(session));
  printf("%.6f %.6f\n", first, now() - second);
  fflush(stdout);
  return getchar() != EOF;
}
