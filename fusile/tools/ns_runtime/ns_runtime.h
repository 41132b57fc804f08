/* NeuralScript's C interface, for C and C++. Link with libmodel.so, which holds one network.
 *
 * Counts are in floats, and batches are row-major. A function that returns an int gives 0, or -1 if it fails.
 * A call that fails changes nothing, and ns_last_error says why.
 *
 * Any threads may share a model. Calls that only read it run side by side, and one that changes it runs alone.
 */
#ifndef NS_RUNTIME_H
#define NS_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

#define NS_RUNTIME_VERSION_MAJOR 1
#define NS_RUNTIME_VERSION_MINOR 2
#define NS_RUNTIME_VERSION_PATCH 0
#define NS_RUNTIME_VERSION "1.2.0"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ns_model ns_model;

/* Where one weight lies in the array of them all. */
typedef struct ns_weight_desc {
    const char *name;
    size_t offset;
    size_t count;
} ns_weight_desc;

/* Every weight, in the order of definition. */
typedef struct ns_weight_layout {
    size_t num_weights;
    const ns_weight_desc *desc;
} ns_weight_layout;

/* ---- Models ---- */

/* How many floats the network's weights are. */
size_t ns_weight_count_static(void);

/* A model with its own copy of the weights. NULL if the count is wrong, memory is short or the CPU is unsuitable. */
ns_model *ns_runtime_init(const float *weights, size_t count);

/* No other call may be using the model. NULL is allowed. */
void ns_free(ns_model *model);

size_t ns_model_weight_count(const ns_model *model);

/* It belongs to the library, and outlives the model. */
const ns_weight_layout *ns_model_layout(const ns_model *model);

/* `count` must be the weight count. */
int ns_model_get_weights(const ns_model *model, float *out, size_t count);

/* ---- Running ---- */

/* How many floats ns_eval_infer writes for such an input. 0 if that is not one or more whole rows. */
size_t ns_model_output_numel(const ns_model *model, size_t input_numel);

/* Runs `forward`. Token ids are passed as floats. The output may overlap the input. */
int ns_eval_infer(ns_model *model, const float *input, float *output, size_t input_numel);

/* Runs `train` and updates the weights once. `*loss` is the loss before the update. */
int ns_runtime_train_step(ns_model *model, const float *input, const float *labels, size_t input_numel, float *loss,
                          float lr);

/* The loss of `train`, with no update. */
int ns_objective_loss(ns_model *model, const float *input, const float *labels, size_t input_numel, float *loss);

/* ---- Checkpoints ---- */

/* Writes the weights, and which experts are alive. The file is replaced in one step, or not at all. */
int ns_save_checkpoint(const ns_model *model, const char *path);

/* Reads them back, and starts the optimizer afresh. */
int ns_load_checkpoint(ns_model *model, const char *path);

/* ---- Experts: each returns how many are alive, which is unchanged if the arguments are invalid ---- */

/* 0 if the network has no MoE layer. */
size_t ns_expert_count(const ns_model *model);

/* Wakes `n` dead slots, or all if they are fewer, each as a copy of a random live expert with noise of up to 0.01. */
size_t ns_expert_birth(ns_model *model, int n);

/* Averages the live expert `b` into another, `a`, and `b` dies. */
size_t ns_expert_merge(ns_model *model, int a, int b);

/* The last live expert cannot be killed. */
size_t ns_expert_kill(ns_model *model, int k);

/* ---- An addition to version 1.2.0 ---- */

/* Why this thread's latest failed call failed, or "" if none has. The text is the library's, and lasts until the
 * thread's next failure. */
const char *ns_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
