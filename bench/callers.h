// What the benchmarks' C programs share.
#pragma once

#include <fusee/fusee.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static inline void check(FuseeStatus status) {
  if (status == FUSEE_OK) return;
  fprintf(stderr, "%s\n", fusee_last_error());
  exit(status);
}

static inline double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}
