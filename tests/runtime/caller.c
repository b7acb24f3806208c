/* Calls two programs as docs/format.md says. The test writes program.h, from their manifests. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

int64_t picks_main_plan(int64_t *), picks_main_run(int64_t *);
int64_t counts_main_plan(int64_t *), counts_main_run(int64_t *);
void picks_pool_grow(void *, int64_t), picks_pool_fork_join(void), picks_pool_stop(void *);

static void *allocate(int64_t bytes) {
  void *memory = NULL;
  return posix_memalign(&memory, 64, bytes + 1) ? NULL : memset(memory, 0, bytes);
}

static void print_message(const char *text, const int64_t *context) {
  for (char *end; *text; text++) {
    if (*text == '{' && text[1] != '{') {
      printf("%ld", (long)context[strtol(text + 1, &end, 10)]);
      text = end;
    } else {
      putchar(*text);
      text += *text == '{' || *text == '}';
    }
  }
  putchar('\n');
}

/* Prints how many rows were picked, the last of them, and the state. */
static void pick(void *pool, int64_t *state, int64_t rows, int64_t columns, int64_t last_id) {
  int64_t context[PICKS_WORDS] = {0}, *ids = allocate(rows * columns * 8), status;
  void *workspaces[2] = {0};
  float *picked = NULL;
  ids[0] = 1, ids[rows * columns - 1] = last_id;
  context[THREADS] = 3, context[PREPARED] = (int64_t)PICKS_WEIGHTS;
  context[FORK_JOIN] = (int64_t)picks_pool_fork_join, context[FORK_JOIN_DATA] = (int64_t)pool;
  context[PICKS_ARGUMENTS_AT] = (int64_t)ids, context[PICKS_ARGUMENTS_AT + 1] = (int64_t)state;
  context[PICKS_SHAPES_AT] = rows, context[PICKS_SHAPES_AT + 1] = columns;
  do {
    if ((status = picks_main_plan(context)) != DONE) break;
    if (context[STAGE] == PICKS_RESULT_STAGE)
      context[PICKS_RESULT_AT] = (int64_t)(picked = allocate(context[PICKS_RESULT_SHAPE_AT] * 4));
    context[WORKSPACE] = (int64_t)(workspaces[context[STAGE]] = allocate(context[WORKSPACE_BYTES]));
  } while ((status = picks_main_run(context)) == UNFINISHED);
  if (status == DONE) {
    int64_t count = context[PICKS_RESULT_SHAPE_AT];
    printf("%ld picked, the last %g, in call %ld\n", (long)count, picked[count - 1], (long)*state);
  } else {
    print_message(PICKS_MESSAGES[context[CHECK] - 1], context);
  }
  free(ids), free(picked), free(workspaces[0]), free(workspaces[1]);
}

static int64_t cancel(void *polls) { return ++*(int *)polls == 2; }

static void count_for_ever(void) {
  int64_t context[COUNTS_WORDS] = {0}, steps = INT64_MAX, result;
  int polls = 0;
  context[THREADS] = 1, context[PREPARED] = (int64_t)COUNTS_WEIGHTS;
  context[POLL] = (int64_t)cancel, context[POLL_DATA] = (int64_t)&polls;
  context[COUNTS_ARGUMENTS_AT] = (int64_t)&steps, context[COUNTS_RESULT_AT] = (int64_t)&result;
  if (counts_main_plan(context) != DONE) return;
  context[WORKSPACE] = (int64_t)allocate(context[WORKSPACE_BYTES]);
  if (counts_main_run(context) == CANCELLED) printf("cancelled at poll %d\n", polls);
  free((void *)context[WORKSPACE]);
}

int main(void) {
  void *pool = allocate(POOL_BYTES);
  int64_t state = 0, other_state = 100;
  picks_pool_grow(pool, 2);
  pick(pool, &state, 40000, 3, 7);
  pick(pool, &other_state, 2, 3, 0);
  pick(pool, &state, 5, 4, 7);
  pick(pool, &state, 5, 3, 10);
  pick(pool, &state, 5, 3, 2);
  picks_pool_stop(pool);
  free(pool);
  count_for_ever();
  return 0;
}
