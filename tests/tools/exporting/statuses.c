/* Calls two exports rightly and wrongly, and prints each status with its message. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gram.h"
#include "pick.h"

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d\n", __LINE__), exit(1)))

static float table[6] = {0, 1, 2, 3, 4, 5};

static void show(int status) { printf("%d %s\n", status, pick_message(status)); }

/* Each thread fails on an index of its own, and must read that in its message. */
static void *work(void *argument) {
    int32_t good = 1, bad = *(int32_t *)argument;
    float rows[2], sum;
    char words[32];
    sprintf(words, "index %d is", (int)bad);
    for (int turn = 0; turn < 200; turn++) {
        int status = pick(table, &bad, 1, true, rows, &sum, 3, 1);
        REQUIRE(pick(table, &good, 1, true, rows, &sum, 3, 1) == FUSILE_OK && sum == 5);
        REQUIRE(status == FUSILE_FAILED_CHECK && strstr(pick_message(status), words));
    }
    return NULL;
}

int main(void) {
    const int32_t ids[2] = {2, -3}, wrong[2] = {0, 3};
    const int8_t x[2] = {1, -2};
    int32_t indices[4] = {10, -20, 30, -40};
    float sum, *rows = malloc(pick_result_rows_count(3, 2) * sizeof *rows);
    int64_t total;
    pthread_t threads[4];

    show(pick(table, ids, 2, true, rows, &sum, 3, 2));
    REQUIRE(rows[0] == 8 && rows[1] == 0 && rows[2] == 10 && rows[3] == 2 && sum == 20);
    show(pick(table, NULL, 2, true, rows, &sum, 3, 2));
    show(pick(table, ids, 2, true, rows, NULL, 3, 2));
    show(pick_packed(NULL));
    show(pick(table, ids, 2, true, rows, &sum, 3, -1));
    show(pick(table, ids, 2, true, rows, &sum, INT64_MAX, 2));
    show(pick(table, ids, 2, false, rows, &sum, 3, 2));
    show(pick(table, ids, 0, true, rows, &sum, 3, 2));
    REQUIRE(rows[0] == 8 && sum == 20);
    show(pick(table, wrong, 2, true, rows, &sum, 3, 2));
    {
        enum { MANY = 1 << 24 };
        int8_t *many = calloc(MANY, 1);
        int status = gram(many, &total, MANY);
        printf("%d %s\n", status, gram_message(status));
        free(many);
    }
    show(pick(table, ids, 2, true, table + 2, &sum, 3, 2));
    show(99);

    REQUIRE(pick(table, NULL, 2, true, NULL, &sum, 3, 0) == FUSILE_OK && sum == 0);
    REQUIRE(gram(x, &total, 2) == FUSILE_OK && total == 3);
    REQUIRE(pick_result_rows_count(3, -1) == -1 && pick_result_rows_count(3, INT64_MAX) == -1);
    REQUIRE(pick_result_class_count(3, 7) == 1);
    for (int n = 0; n < 4; n++) REQUIRE(!pthread_create(&threads[n], NULL, work, &indices[n]));
    for (int n = 0; n < 4; n++) pthread_join(threads[n], NULL);
    free(rows);
    return 0;
}
