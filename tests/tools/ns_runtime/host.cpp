// Prints the layout of any network, through both of the header's paths.
#include <ns/runtime/ns_runtime.h>
#include <ns_runtime.h>

#include <cstdio>
#include <memory>
#include <type_traits>
#include <vector>

static_assert(std::is_same<ns_model, struct ns_model>::value, "both spellings name one type");
static_assert(NS_RUNTIME_VERSION_MAJOR == 1 && NS_RUNTIME_VERSION_MINOR == 2 && NS_RUNTIME_VERSION_PATCH == 0, "");

int main() {
    std::vector<float> weights(ns_weight_count_static());
    std::unique_ptr<ns_model, decltype(&ns_free)> model(ns_runtime_init(weights.data(), weights.size()), ns_free);
    if (!model) {
        std::puts(ns_last_error());
        return 2;
    }
    const ns_weight_layout *layout = ns_model_layout(model.get());
    for (const ns_weight_desc *weight = layout->desc; weight != layout->desc + layout->num_weights; weight++)
        std::printf("%s %zu %zu\n", weight->name, weight->offset, weight->count);
    return ns_model_weight_count(model.get()) != weights.size();
}
