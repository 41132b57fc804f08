/* Usage: host LIBRARY SCENARIO < calls > answers

   A call is the number of a program, its symbols, and its buffers. Each buffer has exactly its size, and a result's is
   left undefined, so that valgrind sees a stray access, or an element that no kernel wrote. */
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST = 256, CALLERS = 4 };
typedef int64_t (*Entry)(void **buffers, int64_t *symbols, int64_t *detail);
typedef struct {
    int64_t program, symbols[MOST], count, arguments, sizes[MOST];
    void *inputs[MOST];
} Call;

static Call calls[MOST];
static int call_count;
static const char *path;
static void *library;
static Entry *programs;

static int64_t word(void) {
    int64_t value;
    assert(fread(&value, 8, 1, stdin) == 1);
    return value;
}

static void read_calls(void) {
    call_count = word();
    for (Call *call = calls; call < calls + call_count; call++) {
        call->program = word();
        for (int64_t n = 0, count = word(); n < count; n++) call->symbols[n] = word();
        call->arguments = word();
        call->count = word();
        for (int n = 0; n < call->count; n++) call->sizes[n] = word();
        for (int n = 0; n < call->arguments; n++) {
            call->inputs[n] = malloc(call->sizes[n]);
            assert(fread(call->inputs[n], 1, call->sizes[n], stdin) == (size_t)call->sizes[n]);
        }
    }
}

/* Makes every call. An answer is a status, a detail, and if the status is 0, every buffer. */
static void answer(FILE *out) {
    for (Call *call = calls; call < calls + call_count; call++) {
        void *buffers[MOST];
        for (int n = 0; n < call->count; n++) buffers[n] = malloc(call->sizes[n]);
        for (int n = 0; n < call->arguments; n++) memcpy(buffers[n], call->inputs[n], call->sizes[n]);
        int64_t head[2] = {0, 0};
        head[0] = programs[call->program](buffers, call->symbols, &head[1]);
        fwrite(head, 8, 2, out);
        for (int n = 0; n < call->count; n++) {
            if (head[0] == 0) fwrite(buffers[n], 1, call->sizes[n], out);
            free(buffers[n]);
        }
    }
    fflush(out);
}

static void *answer_to_stdout(void *unused) {
    char *text;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    answer(out);
    fclose(out);
    fwrite(text, 1, size, stdout);
    fflush(stdout);
    free(text);
    return unused;
}

static void *answer_for_ever(void *out) {
    for (;;) answer(out);
}

/* How many threads there are. Every other than this one must block SIGUSR1 and SIGINT, if `are_deaf`. */
static int count_threads(int are_deaf) {
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));) {
        char name[300], line[300];
        unsigned long blocked = 0, wanted = 1ul << (SIGUSR1 - 1) | 1ul << (SIGINT - 1);
        if (task->d_name[0] == '.') continue;
        count++;
        if (!are_deaf) continue;
        snprintf(name, sizeof name, "/proc/self/task/%s/status", task->d_name);
        FILE *status = fopen(name, "r");
        while (fgets(line, sizeof line, status)) sscanf(line, "SigBlk: %lx", &blocked);
        fclose(status);
        assert((blocked & wanted) == (atoi(task->d_name) == getpid() ? 0 : wanted));
    }
    closedir(tasks);
    return count;
}

static void load(void) {
    library = dlopen(path, RTLD_NOW);
    assert(library);
    programs = dlsym(library, "programs");
}

/* The child answers, with workers of its own if the library is loaded. */
static void answer_in_child(void) {
    int status;
    if (fork() == 0) {
        if (library) answer(stdout);
        exit(library && count_threads(0) < 2);
    }
    assert(wait(&status) > 0 && status == 0);
}

int main(int argc, char **argv) {
    assert(argc == 3);
    const char *scenario = argv[2];
    pthread_t callers[CALLERS];
    alarm(50);
    path = argv[1];
    read_calls();
    load();
    if (!strcmp(scenario, "once")) {
        answer(stdout);
    } else if (!strcmp(scenario, "threads")) {
        for (int n = 0; n < CALLERS; n++) pthread_create(&callers[n], NULL, answer_to_stdout, NULL);
        for (int n = 0; n < CALLERS; n++) pthread_join(callers[n], NULL);
    } else if (!strcmp(scenario, "fork")) {
        answer(stdout);
        answer_in_child();
        answer(stdout);
    } else if (!strcmp(scenario, "busy")) { /* Forks, and then exits, while another thread is in a call. */
        answer(stdout);
        pthread_create(&callers[0], NULL, answer_for_ever, fopen("/dev/null", "w"));
        for (int n = 0; n < 10; n++) answer_in_child();
    } else if (!strcmp(scenario, "reload")) {
        for (int n = 0; n < 2; n++) {
            answer(stdout);
            dlclose(library);
            library = NULL;
            while (count_threads(0) > 1) usleep(100); /* The system lists a thread for a moment after its join. */
            answer_in_child();
            load();
        }
        dlclose(library);
    } else if (!strcmp(scenario, "signals")) {
        answer(stdout);
        fprintf(stderr, "%d threads", count_threads(1));
    } else if (!strcmp(scenario, "traps")) {
        feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
        int enabled = fegetexcept();
        fenv_t before, after;
        fegetenv(&before);
        answer(stdout);
        fegetenv(&after);
        assert(fegetexcept() == enabled && (!enabled || !memcmp(&before, &after, sizeof before)));
    } else {
        return 2;
    }
    return 0;
}
