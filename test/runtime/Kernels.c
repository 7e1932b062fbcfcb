// CPU kernels for the runtime's tests. It is built twice, with two values of
// IMAGE_NUMBER.

#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <unistd.h>

/// (source, target, scale, bias): an element for each task.
void scale(const int64_t *p, int64_t task, void *scratch) {
  ((float *)p[1])[task] =
      ((const float *)p[0])[task] * (float)p[2] + (float)p[3];
}

void combineSum(const int64_t *p, int64_t task, void *scratch) {
  for (int64_t i = task; i < p[2]; i += p[3])
    ((float *)p[1])[i] += ((const float *)p[0])[i];
}

void combineMax(const int64_t *p, int64_t task, void *scratch) {
  const float *source = (const float *)p[0];
  float *target = (float *)p[1];
  for (int64_t i = task; i < p[2]; i += p[3])
    target[i] = source[i] > target[i] ? source[i] : target[i];
}

/// (target, values...): stores the values of `count` scalars, the first.
void storeScalars(const int64_t *p, int64_t task, void *scratch) {
  for (int64_t i = 0; i < p[1]; ++i)
    ((float *)p[0])[i] = (float)p[2 + i];
}

/// (target)
void storeImageNumber(const int64_t *p, int64_t task, void *scratch) {
  *(float *)p[0] = IMAGE_NUMBER;
}

/// (counter's address, goal): adds one, then waits for others to reach the
/// goal.
void meet(const int64_t *p, int64_t task, void *scratch) {
  atomic_int *counter = (atomic_int *)p[0];
  atomic_fetch_add(counter, 1);
  while (atomic_load(counter) < p[1])
    usleep(100);
}

/// (two counters' addresses): adds one to the first, then waits until the
/// second is not 0.
void relay(const int64_t *p, int64_t task, void *scratch) {
  atomic_fetch_add((atomic_int *)p[0], 1);
  while (atomic_load((atomic_int *)p[1]) == 0)
    usleep(100);
}

/// (counter's address): each task waits for the one before it.
void takeTurns(const int64_t *p, int64_t task, void *scratch) {
  atomic_int *counter = (atomic_int *)p[0];
  while (atomic_load(counter) != task)
    usleep(10);
  atomic_fetch_add(counter, 1);
}

/// (address of three counters): tasks now running, the most that ever were, and
/// those whose 4096 bytes of scratch were misaligned or touched by another.
void watchOthers(const int64_t *p, int64_t task, void *scratch) {
  atomic_int *counters = (atomic_int *)p[0];
  int running = atomic_fetch_add(&counters[0], 1) + 1;
  int most = atomic_load(&counters[1]);
  while (most < running &&
         !atomic_compare_exchange_weak(&counters[1], &most, running)) {
  }
  const void *volatile *words = (const void *volatile *)scratch;
  words[0] = words[511] = &running;
  usleep(100);
  if (words[0] != &running || words[511] != &running || (uintptr_t)scratch % 64)
    atomic_fetch_add(&counters[2], 1);
  atomic_fetch_sub(&counters[0], 1);
}

/// (milliseconds)
void linger(const int64_t *p, int64_t task, void *scratch) {
  usleep(1000 * p[0]);
}

/// (signal): raises it, unless it is 0.
void raiseSignal(const int64_t *p, int64_t task, void *scratch) {
  raise((int)p[0]);
}
