/* Trains a NeuralScript classifier on made-up data, saves it, and checks that a reloaded copy predicts the same.
 *
 *     fusile ns examples/neuralscript/mlp.ns --runtime -o out
 *     cc examples/neuralscript/host.c -I out -L out -lmodel -Wl,-rpath,'$ORIGIN' -o out/host
 *     out/host out/model.nsm [STEPS_BETWEEN_REPORTS]
 *
 * It knows nothing of the network but what the library tells it.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ns_runtime.h"

#ifndef STEPS
#define STEPS 300
#endif
#ifndef LOW_LOSS
#define LOW_LOSS 0.1f
#endif
enum { ROWS = 64, STEPS_BETWEEN_BIRTHS = 30 };
static const float RATE = 0.005f;

/* Rows of one float are token ids, and the class is the next token. Wider rows lie around their class's centre. */
typedef struct {
    size_t width, classes;
    float *centres, *input, *labels;
} Task;

static void require(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "Could not %s. %s\n", what, ns_last_error());
        exit(EXIT_FAILURE);
    }
}

/* Uniform in [0, 1), and the same on every machine. */
static float draw(void) {
    static uint32_t state = 1;
    state = state * 1664525u + 1013904223u;
    return (float)(state >> 8) / (float)(1 << 24);
}

/* Each is uniform within `bound` of zero. */
static float *new_floats(size_t count, float bound) {
    float *values = (float *)calloc(count, sizeof *values);
    require(values != NULL, "allocate memory");
    for (size_t i = 0; bound > 0 && i < count; i++) values[i] = bound * (2 * draw() - 1);
    return values;
}

static ns_model *new_model(void) {
    size_t count = ns_weight_count_static();
    float *weights = new_floats(count, 0.125f);
    ns_model *model = ns_runtime_init(weights, count);
    free(weights);
    require(model != NULL, "make a model");
    return model;
}

static Task task_for(const ns_model *model) {
    Task task = {0, 0, NULL, NULL, NULL};
    /* The least input that has an output is one row. */
    while (task.classes == 0 && task.width < 1 << 20) task.classes = ns_model_output_numel(model, ++task.width);
    require(ns_model_output_numel(model, ROWS * task.width) == ROWS * task.classes && task.classes > 0,
            "find an output row for each input row");
    task.centres = new_floats(task.classes * task.width, 1);
    task.input = new_floats(ROWS * task.width, 0);
    task.labels = new_floats(ROWS * task.classes, 0);
    return task;
}

static void next_batch(Task *task) {
    memset(task->labels, 0, ROWS * task->classes * sizeof *task->labels);
    for (size_t row = 0; row < ROWS; row++) {
        size_t label = (size_t)(draw() * (float)task->classes) % task->classes;
        float *input = task->input + row * task->width, *centre = task->centres + label * task->width;
        task->labels[row * task->classes + label] = 1;
        if (task->width == 1)
            *input = (float)((label + task->classes - 1) % task->classes);
        else
            for (size_t i = 0; i < task->width; i++) input[i] = centre[i] + (draw() - 0.5f) / 4;
    }
}

static void train(ns_model *model, Task *task, int steps_between_reports) {
    for (int step = 0; step < STEPS; step++) {
        float loss, rate = RATE * (float)(STEPS - step) / STEPS;
        /* This does nothing once no slot is dead, or if the network has no experts. */
        if (step > 0 && step % STEPS_BETWEEN_BIRTHS == 0) ns_expert_birth(model, 1);
        next_batch(task);
        require(ns_runtime_train_step(model, task->input, task->labels, ROWS * task->width, &loss, rate) == 0, "train");
        if (step % steps_between_reports == 0)
            printf("step %3d  loss %.6f  experts %zu\n", step, loss, ns_expert_count(model));
    }
}

static int predict_the_same(ns_model *a, ns_model *b, const Task *task) {
    size_t numel = ROWS * task->width, count = ns_model_output_numel(a, numel);
    float *outputs = new_floats(2 * count, 0);
    require(ns_eval_infer(a, task->input, outputs, numel) == 0, "predict");
    require(ns_eval_infer(b, task->input, outputs + count, numel) == 0, "predict");
    int are_equal = memcmp(outputs, outputs + count, count * sizeof *outputs) == 0;
    free(outputs);
    return are_equal;
}

int main(int argc, char **argv) {
    int steps_between_reports = argc > 2 ? atoi(argv[2]) : STEPS / 10;
    if (argc < 2 || steps_between_reports < 1) {
        fprintf(stderr, "usage: %s CHECKPOINT [STEPS_BETWEEN_REPORTS]\n", argv[0]);
        return EXIT_FAILURE;
    }
    ns_model *model = new_model();
    const ns_weight_layout *layout = ns_model_layout(model);
    for (size_t i = 0; i < layout->num_weights; i++)
        printf("%-16s %8zu floats at %zu\n", layout->desc[i].name, layout->desc[i].count, layout->desc[i].offset);

    Task task = task_for(model);
    train(model, &task, steps_between_reports);
    float loss;
    next_batch(&task);
    require(ns_objective_loss(model, task.input, task.labels, ROWS * task.width, &loss) == 0, "find the loss");
    printf("The loss on a new batch is %.6f.\n", loss);

    ns_model *reloaded = new_model();
    require(ns_save_checkpoint(model, argv[1]) == 0, "save the checkpoint");
    require(ns_load_checkpoint(reloaded, argv[1]) == 0, "load the checkpoint");
    int is_same = predict_the_same(model, reloaded, &task);
    printf("The reloaded model predicts %s.\n", is_same ? "the same" : "something else");

    free(task.centres);
    free(task.input);
    free(task.labels);
    ns_free(reloaded);
    ns_free(model);
    return is_same && loss < LOW_LOSS ? EXIT_SUCCESS : EXIT_FAILURE;
}
