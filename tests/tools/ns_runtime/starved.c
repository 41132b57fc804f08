/* Takes a step of small.ns with memory that runs out after 0, 1, 2... allocations. It prints how many steps failed. */
#define _GNU_SOURCE
#include <errno.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ns_runtime.h"

enum { COUNT = 248, ROWS = 4000, CLASSES = 3, MOST_GRANTS = 12, PLENTY = 1 << 30, REFUSED = 2 };

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)))

static float first[COUNT], ids[ROWS], gold[ROWS * CLASSES];
static int grants = PLENTY;

/* The library's pool calls this one in the place of the C library's. */
int posix_memalign(void **block, size_t alignment, size_t size) {
    if (__atomic_fetch_sub(&grants, 1, __ATOMIC_RELAXED) <= 0) return ENOMEM;
    return (*block = memalign(alignment, size)) ? 0 : ENOMEM;
}

/* A step that is refused is taken again, and must end as that of a model which never lacked memory. */
static int starve(int granted) {
    float ours[COUNT], theirs[COUNT], loss = -1, expected;
    ns_model *model = ns_runtime_init(first, COUNT), *fed = ns_runtime_init(first, COUNT);
    int status;
    grants = granted;
    status = ns_runtime_train_step(model, ids, gold, ROWS, &loss, 0.05f);
    grants = PLENTY;
    if (status) {
        CHECK(strstr(ns_last_error(), "not enough memory") && loss == -1);
        CHECK(ns_runtime_train_step(model, ids, gold, ROWS, &loss, 0.05f) == 0);
    }
    CHECK(ns_runtime_train_step(fed, ids, gold, ROWS, &expected, 0.05f) == 0 && loss == expected);
    CHECK(ns_model_get_weights(model, ours, COUNT) == 0 && ns_model_get_weights(fed, theirs, COUNT) == 0);
    CHECK(memcmp(ours, theirs, sizeof ours) == 0);
    return status ? REFUSED : 0;
}

int main(void) {
    int refusals = 0;
    for (int n = 0; n < COUNT; n++) first[n] = (float)(n * 37 % 101) / 101 - 0.5f;
    for (int n = 0; n < ROWS; n++) ids[n] = (float)(n % 8), gold[n * CLASSES + n % 8 % CLASSES] = 1;
    for (int granted = 0; granted < MOST_GRANTS; granted++) {
        int status;
        if (fork() == 0) _exit(starve(granted)); /* A new process has an empty pool. */
        CHECK(wait(&status) > 0 && WIFEXITED(status) && WEXITSTATUS(status) != 1);
        refusals += WEXITSTATUS(status) == REFUSED;
    }
    printf("%d\n", refusals);
    return 0;
}
