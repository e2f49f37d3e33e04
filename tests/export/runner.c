/* Runs an export named "net": runner WEIGHTS THREADS REQUESTS REPLIES.
 *
 * A tensor in either file is its rank, its shape and its length as 64-bit numbers, then its bytes.
 * Each request is all inputs, and is answered with all outputs.
 */
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

enum { MOST = 32 };

static int read_tensor(FILE *file, tw_tensor *tensor, int64_t *shape) {
    size_t rank, bytes;
    if (fread(&rank, 8, 1, file) != 1 || fread(shape, 8, rank, file) != rank ||
        fread(&bytes, 8, 1, file) != 1)
        return 0;
    void *data = malloc(bytes);
    *tensor = (tw_tensor){data, bytes, rank, shape};
    return fread(data, 1, bytes, file) == bytes;
}

int main(int count, char **words) {
    tw_error error;
    tw_net_model *model;
    if (count != 5)
        return 100;
    tw_status status = tw_net_create(words[1], atoi(words[2]), &model, &error);
    if (status)
        return fprintf(stderr, "%s\n", error.message), status;
    FILE *requests = fopen(words[3], "rb"), *replies = fopen(words[4], "wb");
    size_t input_count, output_count;
    tw_net_inputs(&input_count);
    tw_net_outputs(&output_count);
    tw_tensor inputs[MOST], outputs[MOST];
    int64_t shapes[MOST][MOST];
    while (!status && read_tensor(requests, &inputs[0], shapes[0])) {
        for (size_t number = 1; number < input_count; number++)
            read_tensor(requests, &inputs[number], shapes[number]);
        status = tw_net_run(model, inputs, input_count, outputs, output_count, &error);
        for (tw_tensor *output = outputs; !status && output < outputs + output_count; output++) {
            fwrite(&output->rank, 8, 1, replies);
            fwrite(output->shape, 8, output->rank, replies);
            fwrite(&output->bytes, 8, 1, replies);
            fwrite(output->data, 1, output->bytes, replies);
        }
        for (size_t number = 0; number < input_count; number++)
            free((void *)inputs[number].data);
    }
    if (status)
        fprintf(stderr, "%s\n", error.message);
    fclose(requests);
    fclose(replies);
    tw_net_destroy(model);
    return status;
}
