/* Runs a stream of an export named "net": streams REQUESTS REPLIES OTHER_REPLIES.
 *
 * The files are as for runner.c, but a rank of -1 leaves an input out, and each reply starts with
 * the status. Every third run moves on to a copy of the stream. After a reset, all the requests are
 * served again, while another thread serves them with a stream of its own.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

enum { MOST = 8 };

typedef struct Job {
    tw_net_stream *stream;
    const char *requests;
    FILE *replies;
} Job;

static int read_tensor(FILE *file, tw_tensor *tensor, int64_t *shape) {
    size_t rank, bytes;
    *tensor = (tw_tensor){0};
    if (fread(&rank, 8, 1, file) != 1)
        return 0;
    if (rank == (size_t)-1)
        return 1;
    if (fread(shape, 8, rank, file) != rank || fread(&bytes, 8, 1, file) != 1)
        return 0;
    void *data = malloc(bytes);
    *tensor = (tw_tensor){data, bytes, rank, shape};
    return fread(data, 1, bytes, file) == bytes;
}

static void *serve(void *argument) {
    Job *job = argument;
    FILE *requests = fopen(job->requests, "rb");
    size_t input_count, output_count;
    tw_net_inputs(&input_count);
    tw_net_outputs(&output_count);
    tw_tensor inputs[MOST], outputs[MOST];
    int64_t shapes[MOST][MOST];
    for (int turn = 0; read_tensor(requests, &inputs[0], shapes[0]); turn++) {
        for (size_t number = 1; number < input_count; number++)
            read_tensor(requests, &inputs[number], shapes[number]);
        if (turn % 3 == 0) {
            tw_net_stream *old = job->stream;
            if (tw_net_stream_copy(old, &job->stream, NULL))
                exit(1);
            tw_net_stream_destroy(old);
        }
        int64_t status =
            tw_net_stream_run(job->stream, inputs, input_count, outputs, output_count, NULL);
        fwrite(&status, 8, 1, job->replies);
        for (tw_tensor *output = outputs; !status && output < outputs + output_count; output++) {
            fwrite(&output->rank, 8, 1, job->replies);
            fwrite(output->shape, 8, output->rank, job->replies);
            fwrite(&output->bytes, 8, 1, job->replies);
            fwrite(output->data, 1, output->bytes, job->replies);
        }
        for (size_t number = 0; number < input_count; number++)
            free((void *)inputs[number].data);
    }
    fclose(requests);
    return NULL;
}

int main(int count, char **words) {
    tw_net_model *model;
    if (count != 4 || tw_net_create("net.weights", 2, &model, NULL))
        return 1;
    Job first = {NULL, words[1], fopen(words[2], "wb")};
    Job second = {NULL, words[1], fopen(words[3], "wb")};
    if (tw_net_stream_create(model, &first.stream, NULL) ||
        tw_net_stream_create(model, &second.stream, NULL))
        return 2;
    serve(&first);
    pthread_t thread;
    if (tw_net_stream_reset(first.stream, NULL) || pthread_create(&thread, NULL, serve, &second))
        return 3;
    serve(&first);
    pthread_join(thread, NULL);
    tw_net_stream *none;
    if (tw_net_stream_create(NULL, &none, NULL) != TW_BAD_ARGUMENT || none ||
        tw_net_stream_copy(NULL, &none, NULL) != TW_BAD_ARGUMENT ||
        tw_net_stream_reset(NULL, NULL) != TW_BAD_ARGUMENT ||
        tw_net_stream_run(NULL, NULL, 0, NULL, 0, NULL) != TW_BAD_ARGUMENT)
        return 4;
    fclose(first.replies);
    fclose(second.replies);
    tw_net_stream_destroy(first.stream);
    tw_net_stream_destroy(second.stream);
    tw_net_stream_destroy(NULL);
    tw_net_destroy(model);
    return 0;
}
