// `detect MODEL VALUE...` passes the values as the rows of `table`, an f32[any, 5], and prints the i64 vector `output`,
// whose length depends on them. A run that takes over a second is cancelled, and then repeated on zeros.

#include <fusee/fusee.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static FuseeSession* session;

static void cancel(int number) {
  (void)number;
  fusee_session_cancel(session);  // NOLINT(bugprone-signal-handler): fusee.h allows it.
}

int main(int count, char** words) {
  static float values[4096];
  FuseeModel* model;
  if (count < 2 || count > 4096 || fusee_model_load(words[1], NULL, &model) || fusee_session_create(model, &session))
    return 1;
  for (int i = 2; i < count; ++i) values[i - 2] = strtof(words[i], NULL);
  int64_t shape[] = {(count - 2) / 5, 5};
  DLTensor tensor = {values, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
  fusee_session_set_input(session, "table", &tensor);

  signal(SIGALRM, cancel);
  alarm(1);
  FuseeStatus status = fusee_session_run(session);
  if (status == FUSEE_CANCELLED) {
    printf("%s\n", fusee_last_error());
    memset(values, 0, sizeof values);
    status = fusee_session_run(session);
  }
  if (status != FUSEE_OK || fusee_model_output(model, 0, NULL, &tensor)) return 1;
  printf("%lld:", (long long)tensor.shape[0]);
  if (fusee_session_output(session, "output", &tensor)) return 1;
  for (int64_t i = 0; i < tensor.shape[0]; ++i) printf(" %lld", (long long)((int64_t*)tensor.data)[i]);
  return 0;
}
