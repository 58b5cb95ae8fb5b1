// Prints the embedding of a sentence, given its token ids. docs/deploying.md says how to export the model.
//
//   cc embed.c $(pkg-config --cflags --libs fusee) -o embed
//   ./embed minilm.fusee 101 7592 2088 102

#include <fusee/fusee.h>
#include <stdio.h>
#include <stdlib.h>

static void check(FuseeStatus status) {
  if (status == FUSEE_OK) return;
  fprintf(stderr, "%s\n", fusee_last_error());
  exit(status);
}

int main(int count, char** words) {
  if (count < 3) {
    fprintf(stderr, "usage: %s MODEL.fusee TOKEN...\n", words[0]);
    return FUSEE_MISUSE;
  }
  int64_t shape[] = {1, count - 2};
  int64_t ids[shape[1]];
  int64_t mask[shape[1]];
  for (int i = 0; i < shape[1]; ++i) {
    ids[i] = atoll(words[i + 2]);
    mask[i] = 1;
  }

  FuseeModel* model;
  FuseeSession* session;
  check(fusee_model_load(words[1], NULL, &model));
  check(fusee_session_create(model, &session));
  DLTensor input = {.data = ids, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLInt, 64, 1}, .shape = shape};
  check(fusee_session_set_input(session, "input_ids", &input));
  input.data = mask;
  check(fusee_session_set_input(session, "attention_mask", &input));
  check(fusee_session_run(session));

  DLTensor states;
  check(fusee_session_output(session, "last_hidden_state", &states));
  const int64_t width = states.shape[2];
  for (int64_t feature = 0; feature < width; ++feature) {
    double sum = 0;
    for (int64_t token = 0; token < shape[1]; ++token) sum += ((const float*)states.data)[token * width + feature];
    printf("%.7g\n", sum / (double)shape[1]);
  }
  fusee_session_free(session);
  fusee_model_free(model);
  return 0;
}
