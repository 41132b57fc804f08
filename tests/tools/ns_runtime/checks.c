/* Gives the library of small.ns every kind of bad input. It runs in an empty folder, and must leave that empty. */
#define _GNU_SOURCE
#include <dirent.h>
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ns_runtime.h"

enum { COUNT = 248, ROWS = 5, CLASSES = 3, CAPACITY = 4, NSM1_BYTES = 12 + 4 * COUNT, NSM2_BYTES = NSM1_BYTES + 16 };

#define CHECK(condition) ((condition) ? (void)0 : failed(#condition, __LINE__))
#define REFUSED(call, words) CHECK((call) == -1 && strstr(ns_last_error(), words))

static const float IDS[ROWS] = {0, 7, 3, 3, 1}, GOLD[ROWS * CLASSES] = {1, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 1, 1, 0, 0};
static float first[COUNT];

static void failed(const char *condition, int line) {
    fprintf(stderr, "line %d: %s\nlast error: %s\n", line, condition, ns_last_error());
    exit(1);
}

static float step(ns_model *model) {
    float loss;
    CHECK(ns_runtime_train_step(model, IDS, GOLD, ROWS, &loss, 0.05f) == 0);
    return loss;
}

/* It has moments and a step count to lose. */
static ns_model *trained(void) {
    ns_model *model = ns_runtime_init(first, COUNT);
    CHECK(model);
    step(model);
    return model;
}

/* The optimizer's state and the seeds show in what comes next. It frees both. */
static void check_twins(ns_model *a, ns_model *b) {
    float ours[COUNT], theirs[COUNT];
    CHECK(ns_expert_count(a) == ns_expert_count(b) && ns_expert_birth(a, 1) == ns_expert_birth(b, 1));
    CHECK(step(a) == step(b));
    CHECK(ns_model_get_weights(a, ours, COUNT) == 0 && ns_model_get_weights(b, theirs, COUNT) == 0);
    CHECK(memcmp(ours, theirs, sizeof ours) == 0);
    ns_free(a);
    ns_free(b);
}

static void put(const char *path, const void *bytes, size_t length) {
    FILE *file = fopen(path, "wb");
    CHECK(file && fwrite(bytes, 1, length, file) == length && fclose(file) == 0);
}

static size_t get(const char *path, void *bytes, size_t room) {
    FILE *file = fopen(path, "rb");
    CHECK(file);
    size_t length = fread(bytes, 1, room, file);
    fclose(file);
    return length;
}

static int files_here(void) {
    int count = -2;
    DIR *folder = opendir(".");
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static void null_pointers_and_weight_counts(ns_model *model) {
    float out[COUNT], loss;
    CHECK(!ns_runtime_init(NULL, COUNT) && !ns_runtime_init(first, 0) && !ns_runtime_init(first, COUNT - 1));
    CHECK(!ns_runtime_init(first, COUNT + 1) && strstr(ns_last_error(), "248"));
    ns_free(NULL);
    CHECK(!ns_model_weight_count(NULL) && !ns_model_layout(NULL) && !ns_model_output_numel(NULL, 1));
    CHECK(!ns_expert_count(NULL) && !ns_expert_birth(NULL, 1));
    CHECK(!ns_expert_merge(NULL, 0, 1) && !ns_expert_kill(NULL, 0));
    REFUSED(ns_model_get_weights(model, out, COUNT - 1), "weight count");
    REFUSED(ns_model_get_weights(model, out, COUNT + 1), "weight count");
    for (int null = 0; null < 4; null++) {
        ns_model *m = null == 0 ? NULL : model;
        const float *input = null == 1 ? NULL : IDS, *labels = null == 3 ? NULL : GOLD;
        float *result = null == 2 ? NULL : &loss;
        REFUSED(ns_runtime_train_step(m, input, labels, ROWS, result, 0.1f), "null");
        REFUSED(ns_objective_loss(m, input, labels, ROWS, result), "null");
        if (null < 3) REFUSED(ns_eval_infer(m, input, result ? out : NULL, ROWS), "null");
        if (null < 2) {
            REFUSED(ns_model_get_weights(m, m ? NULL : out, COUNT), "null");
            REFUSED(ns_save_checkpoint(m, m ? NULL : "never"), "null");
            REFUSED(ns_load_checkpoint(m, m ? NULL : "never"), "null");
        }
    }
}

static void refuse_batch(ns_model *model, const float *ids, size_t numel, const char *words) {
    float out[ROWS * CLASSES], loss = 42;
    memcpy(out, GOLD, sizeof out);
    REFUSED(ns_eval_infer(model, ids, out, numel), words);
    REFUSED(ns_objective_loss(model, ids, GOLD, numel, &loss), words);
    REFUSED(ns_runtime_train_step(model, ids, GOLD, numel, &loss, 0.1f), words);
    CHECK(loss == 42 && memcmp(out, GOLD, sizeof out) == 0);
}

static void bad_batches(ns_model *model) {
    const size_t counts[] = {0, SIZE_MAX, SIZE_MAX / 2 + 1, SIZE_MAX / 4 + 2, SIZE_MAX / 3 + 1};
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
        CHECK(ns_model_output_numel(model, counts[i]) == 0);
        refuse_batch(model, IDS, counts[i], "input_numel");
    }
    refuse_batch(model, IDS, (size_t)1 << 44, "memory");
    const float bad_ids[] = {-1, 8, 2.5f, 1e30f, NAN, INFINITY, -INFINITY}, rates[] = {NAN, INFINITY, -INFINITY, -0.1f};
    for (size_t i = 0; i < sizeof bad_ids / sizeof *bad_ids; i++) {
        const float ids[ROWS] = {0, 1, 2, 3, bad_ids[i]};
        refuse_batch(model, ids, ROWS, "`words`");
    }
    float loss = 42, gold[ROWS * CLASSES] = {NAN};
    for (size_t i = 0; i < 4; i++) REFUSED(ns_runtime_train_step(model, IDS, GOLD, ROWS, &loss, rates[i]), "lr");
    REFUSED(ns_runtime_train_step(model, IDS, gold, ROWS, &loss, 0.1f), "not finite");
    CHECK(loss == 42 && ns_objective_loss(model, IDS, GOLD, ROWS, &loss) == 0 && loss != 42);
}

static void bad_experts(ns_model *model) {
    const int slots[] = {INT_MIN, -1, 2, 3, CAPACITY, INT_MAX};
    for (size_t i = 0; i < sizeof slots / sizeof *slots; i++) {
        CHECK(ns_expert_kill(model, slots[i]) == 2);
        CHECK(ns_expert_merge(model, 0, slots[i]) == 2 && ns_expert_merge(model, slots[i], 0) == 2);
        CHECK(slots[i] > 0 || ns_expert_birth(model, slots[i]) == 2);
    }
    CHECK(ns_expert_birth(model, 0) == 2 && ns_expert_merge(model, 1, 1) == 2 && strstr(ns_last_error(), "No expert"));
    ns_model *other = trained();
    CHECK(ns_expert_kill(other, 0) == 1 && ns_expert_kill(other, 1) == 1);
    CHECK(ns_expert_birth(other, 3) == CAPACITY && ns_expert_birth(other, 1) == CAPACITY);
    CHECK(ns_expert_kill(other, 2) == CAPACITY - 1 && ns_expert_birth(other, INT_MAX) == CAPACITY);
    ns_free(other);
}

static void bad_files(ns_model *model) {
    unsigned char good[NSM2_BYTES + 1] = {0}, bad[NSM2_BYTES + 1];
    ns_model *other = ns_runtime_init(first, COUNT);
    CHECK(ns_save_checkpoint(other, "file") == 0 && get("file", good, sizeof good) == NSM2_BYTES);
    ns_free(other);
    const size_t lengths[] = {0, 3, 4, 11, 12, 13, NSM1_BYTES, NSM1_BYTES + 4, NSM2_BYTES - 1, NSM2_BYTES + 1};
    for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
        put("file", good, lengths[i]);
        REFUSED(ns_load_checkpoint(model, "file"), "length");
    }
    const struct { size_t at, bytes; unsigned char value; const char *words; } edits[] = {
        {0, 1, '3', "not an NSM"},           {3, 1, 0, "not an NSM"},
        {0, 1, '1', "length"},               {4, 1, COUNT - 1, "weight count"},
        {11, 1, 0x40, "weight count"},       {NSM1_BYTES, 1, 0, "one MoE layer"},
        {NSM1_BYTES, 1, 2, "one MoE layer"}, {NSM1_BYTES + 4, 1, 3, "capacity"},
        {NSM1_BYTES + 11, 1, 1, "capacity"}, {NSM1_BYTES + 12, CAPACITY, 0, "no live expert"},
        {NSM2_BYTES - 1, 1, 2, "neither"},
    };
    for (size_t i = 0; i < sizeof edits / sizeof *edits; i++) {
        memcpy(bad, good, sizeof bad);
        memset(bad + edits[i].at, edits[i].value, edits[i].bytes);
        put("file", bad, NSM2_BYTES);
        REFUSED(ns_load_checkpoint(model, "file"), edits[i].words);
    }
    CHECK(unlink("file") == 0);
    REFUSED(ns_load_checkpoint(model, "file"), "cannot be read");
    REFUSED(ns_load_checkpoint(model, ""), "cannot be read");
    REFUSED(ns_load_checkpoint(model, "."), "cannot be read");
}

static void failed_saves(const ns_model *model) {
    char text[8], name[5000] = {0};
    struct rlimit usual, small;
    struct stat facts;
    REFUSED(ns_save_checkpoint(model, "missing/file"), "cannot be written");
    REFUSED(ns_save_checkpoint(model, ""), "cannot be written");
    REFUSED(ns_save_checkpoint(model, "."), "plain file");
    CHECK(mkfifo("pipe", 0600) == 0);
    REFUSED(ns_save_checkpoint(model, "pipe"), "plain file");
    CHECK(stat("pipe", &facts) == 0 && S_ISFIFO(facts.st_mode) && unlink("pipe") == 0);
    CHECK(ns_save_checkpoint(model, memset(name, 'x', NAME_MAX)) == 0 && unlink(name) == 0);
    REFUSED(ns_save_checkpoint(model, memset(name, 'x', sizeof name - 1)), "cannot be written");

    /* As on a full disk, the write stops part way. */
    put("file", "old", 4);
    signal(SIGXFSZ, SIG_IGN);
    getrlimit(RLIMIT_FSIZE, &usual);
    small = usual, small.rlim_cur = 100;
    setrlimit(RLIMIT_FSIZE, &small);
    int status = ns_save_checkpoint(model, "file");
    setrlimit(RLIMIT_FSIZE, &usual);
    CHECK(status == -1 && get("file", text, sizeof text) == 4 && strcmp(text, "old") == 0 && files_here() == 1);

    CHECK(chmod("file", 0640) == 0 && symlink("file", "link") == 0 && ns_save_checkpoint(model, "link") == 0);
    CHECK(stat("file", &facts) == 0 && facts.st_size == NSM2_BYTES && (facts.st_mode & 0777) == 0640);
    CHECK(unlink("link") == 0 && unlink("file") == 0);
}

static void loading_starts_afresh(void) {
    ns_model *fresh = ns_runtime_init(first, COUNT), *used = trained();
    CHECK(ns_expert_birth(used, 1) == 3);
    CHECK(ns_save_checkpoint(fresh, "./file") == 0 && ns_load_checkpoint(used, "file") == 0 && unlink("file") == 0);
    check_twins(fresh, used);
}

static void *use(void *model) {
    float out[ROWS * CLASSES];
    CHECK(*ns_last_error() == 0);
    for (int turn = 0; turn < 20; turn++) {
        step(model);
        CHECK(ns_eval_infer(model, IDS, out, ROWS) == 0 && ns_save_checkpoint(model, "file") == 0);
    }
    return NULL;
}

/* All steps are alike, so unless one is lost or torn their order does not matter. */
static void threads(void) {
    ns_model *shared = trained(), *own = trained(), *alone = trained();
    pthread_t handles[4];
    for (int i = 0; i < 4; i++) CHECK(pthread_create(&handles[i], NULL, use, i < 3 ? shared : own) == 0);
    for (int turn = 0; turn < 60; turn++) step(alone);
    for (int i = 0; i < 4; i++) pthread_join(handles[i], NULL);
    check_twins(shared, alone);
    CHECK(ns_load_checkpoint(own, "file") == 0 && unlink("file") == 0);
    ns_free(own);
}

int main(void) {
    for (int i = 0; i < COUNT; i++) first[i] = (float)(i * 37 % 101 - 50) / 64;
    CHECK(ns_weight_count_static() == COUNT && *ns_last_error() == 0);
    ns_model *model = trained();
    null_pointers_and_weight_counts(model);
    bad_batches(model);
    bad_experts(model);
    bad_files(model);
    failed_saves(model);
    check_twins(model, trained());
    loading_starts_afresh();
    threads();
    CHECK(files_here() == 0);
    puts("All is refused.");
    return 0;
}
