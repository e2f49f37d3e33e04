/* Runs ${name} on inputs of zeros. In this folder:
 *
 *     ${command}
 */
#include <stdio.h>
#include <stdlib.h>

#include "${name}.h"

enum { INPUT_COUNT = ${input_count}, OUTPUT_COUNT = ${output_count} };

/* A size that the model leaves open may differ from run to run. */
static const int64_t shapes[][${most_axes}] = {${shapes}};

static void print(const char *role, const tw_info *info, const tw_tensor *tensor) {
    printf("%s %s: %s[", role, info->name, info->dtype);
    for (size_t axis = 0; axis < tensor->rank; axis++)
        printf("%s%lld", axis ? ", " : "", (long long)tensor->shape[axis]);
    printf("]\n");
}

int main(void) {
    tw_error error;
    tw_${name}_model *model;
    if (tw_${name}_create("${name}.weights", 0, &model, &error) != TW_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }

    size_t input_count, output_count;
    const tw_info *input_infos = tw_${name}_inputs(&input_count);
    const tw_info *output_infos = tw_${name}_outputs(&output_count);
    tw_tensor inputs[INPUT_COUNT + 1], outputs[OUTPUT_COUNT]; /* C has no empty arrays */
    for (size_t number = 0; number < input_count; number++) {
        const tw_info *info = &input_infos[number];
        size_t bytes = info->element_bytes;
        for (size_t axis = 0; axis < info->rank; axis++)
            bytes *= (size_t)shapes[number][axis];
        tw_tensor input = {calloc(bytes, 1), bytes, info->rank, shapes[number]};
        inputs[number] = input;
        print("input", info, &input);
    }
${omissions}
    tw_status status = tw_${name}_run(model, inputs, input_count, outputs, output_count, &error);
    if (status != TW_OK)
        fprintf(stderr, "%s\n", error.message);
    for (size_t number = 0; status == TW_OK && number < output_count; number++)
        print("output", &output_infos[number], &outputs[number]); /* its values are at .data */

    for (size_t number = 0; number < input_count; number++)
        free((void *)inputs[number].data);
    tw_${name}_destroy(model);
    return status != TW_OK;
}
