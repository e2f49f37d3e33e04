/* A series of runs, each of which takes up the state that the last one left. tw_${name}_run is the
 * first run of a new one. Streams share their model's weights and threads, so destroy them before
 * it. Each serves one caller at a time, and several may run at once. */
typedef struct tw_${name}_stream tw_${name}_stream;

tw_status tw_${name}_stream_create(
    tw_${name}_model *model, tw_${name}_stream **stream, tw_error *error);

/* As tw_${name}_run, but the outputs' memory is the stream's. A run that fails leaves the state as
 * it was. The stream supplies an input that is marked optional above, if its shape is null. */
tw_status tw_${name}_stream_run(
    tw_${name}_stream *stream,
    const tw_tensor *inputs, size_t input_count,
    tw_tensor *outputs, size_t output_count,
    tw_error *error);

/* Goes back to the start, and frees the state's memory. */
tw_status tw_${name}_stream_reset(tw_${name}_stream *stream, tw_error *error);

/* Makes a stream that goes on from the same point, with state of its own. */
tw_status tw_${name}_stream_copy(
    tw_${name}_stream *stream, tw_${name}_stream **copy, tw_error *error);

/* A null pointer is ignored. */
void tw_${name}_stream_destroy(tw_${name}_stream *stream);

