/* The streams of a model with state: what `runtime/stream.py` does, without Python. */

/* It borrows its model's weights and threads, and has the rest of a model's memory to itself. */
typedef struct NAMED(stream) {
    Model model;
} Stream;

static tw_status supply(Model *model, size_t number, tw_tensor *inputs, tw_error *error) {
    const Supply *supply = &supplies[number];
    const tw_info *info = &input_infos[supply->input];
    tw_status status = check_input(TOKENS, &inputs[TOKENS], error);
    if (status)
        return status;
    int64_t *shape = model->supplied_shapes[number], length = model->store.length;
    shape[0] = inputs[TOKENS].shape[0];
    shape[1] = inputs[TOKENS].shape[1] + (supply->is_mask ? length : 0);
    int64_t width = shape[1], *own = shape + 2 - info->rank, bytes = byte_count(info, info->rank, own);
    if (!reserve(&model->supplied[number], bytes))
        return out_of_memory(error, "an input");
    char *data = model->supplied[number].memory;
    for (int64_t element = 0; element * (int64_t)info->element_bytes < bytes; element++) {
        uint64_t value = supply->is_mask ? supply->one : (uint64_t)(length + element % width);
        memcpy(data + (size_t)element * info->element_bytes, &value, info->element_bytes);
    }
    inputs[supply->input] = (tw_tensor){data, (size_t)bytes, info->rank, own};
    return TW_OK;
}

/* The first run gives the state's open sizes, and later ones must keep those of the caches. */
static tw_status settle_sizes(Store *store, const tw_tensor *inputs, tw_error *error) {
    for (size_t number = 0; number < SOURCE_COUNT; number++) {
        Source source = sources[number];
        tw_status status = check_input(source.input, &inputs[source.input], error);
        if (status)
            return status;
        long long size = inputs[source.input].shape[source.axis], kept = store->open_sizes[number];
        if (!store->has_run)
            store->open_sizes[number] = size;
        else if (source.is_binding && size != kept)
            return fail(
                error, TW_WRONG_SIZE,
                "Axis %zu of input '%s' must be %lld, as in the stream's state, not %lld. "
                "Reset the stream, or use another.",
                source.axis, input_infos[source.input].name, kept, size);
    }
    return store->has_run || start_store(store) ? TW_OK : out_of_memory(error, "the state");
}

/* The outputs' memory goes to the state, and the state's to the next run's outputs. */
static void advance(Model *model, const tw_tensor *outputs) {
    Store *store = &model->store;
    for (size_t number = 0; number < SWAPPED_COUNT; number++) {
        const tw_tensor *output = &outputs[SHOWN_OUTPUT_COUNT + number];
        Slot *slot = &model->outputs[SHOWN_OUTPUT_COUNT + number].slot, taken = *slot;
        *slot = store->swapped[number];
        store->swapped[number] = taken;
        memcpy(store->swapped_shapes[number], output->shape, output->rank * sizeof *output->shape);
    }
    store->length = *(const int64_t *)outputs[OUTPUT_COUNT - 1].data;
    store->has_run = true;
}

static tw_status run_on(Model *model, const tw_tensor *given, tw_tensor *results, tw_error *error) {
    Store *store = &model->store;
    tw_tensor inputs[INPUT_COUNT + 1], outputs[OUTPUT_COUNT];
    tw_status status;
    if (!store->has_run) /* a first run may have failed, at other sizes */
        empty_store(store);
    for (size_t number = 0; number < SHOWN_INPUT_COUNT; number++)
        inputs[number] = given[number];
    for (size_t number = 0; number < SUPPLY_COUNT; number++)
        if (!inputs[supplies[number].input].shape && (status = supply(model, number, inputs, error)))
            return status;
    if ((status = settle_sizes(store, inputs, error)))
        return status;
    for (size_t number = 0; number < SWAPPED_COUNT; number++) {
        const tw_info *info = &input_infos[SHOWN_INPUT_COUNT + number];
        const int64_t *shape = store->swapped_shapes[number];
        size_t bytes = (size_t)byte_count(info, info->rank, shape);
        tw_tensor tensor = {store->swapped[number].memory, bytes, info->rank, shape};
        inputs[SHOWN_INPUT_COUNT + number] = tensor;
    }
    if ((status = run(model, inputs, outputs, error)))
        return status;
    advance(model, outputs);
    memcpy(results, outputs, SHOWN_OUTPUT_COUNT * sizeof *outputs);
    return TW_OK;
}

static tw_status run_afresh(Model *model, const tw_tensor *inputs, tw_tensor *outputs, tw_error *error) {
    empty_store(&model->store);
    return run_on(model, inputs, outputs, error);
}

static tw_status new_stream(const Model *model, Stream **result, tw_error *error) {
    if (result)
        *result = NULL;
    if (!model || !result)
        return fail(error, TW_BAD_ARGUMENT, "The model, the stream or its address is null.");
    if (!(*result = calloc(1, sizeof **result)))
        return out_of_memory(error, "the stream");
    Model *own = &(*result)->model;
    own->variant = model->variant;
    own->weight_places = model->weight_places;
    set_up_context(own, model->context.pool, model->context.threads);
    return TW_OK;
}

PUBLIC tw_status NAMED(stream_create)(Model *model, Stream **result, tw_error *error) {
    return new_stream(model, result, error);
}

PUBLIC void NAMED(stream_destroy)(Stream *stream) {
    if (stream)
        release_working_memory(&stream->model);
    free(stream);
}

PUBLIC tw_status NAMED(stream_run)(
    Stream *stream, const tw_tensor *inputs, size_t input_count, tw_tensor *outputs,
    size_t output_count, tw_error *error) {
    return guarded(run_on, (Model *)stream, inputs, input_count, outputs, output_count, error);
}

PUBLIC tw_status NAMED(stream_reset)(Stream *stream, tw_error *error) {
    tw_status status = claim((Model *)stream, error);
    if (status)
        return status;
    empty_store(&stream->model.store);
    stream->model.is_running = false;
    return TW_OK;
}

PUBLIC tw_status NAMED(stream_copy)(Stream *stream, Stream **result, tw_error *error) {
    Model *model = (Model *)stream;
    tw_status status = new_stream(model, result, error);
    if (!status && !(status = claim(model, error))) {
        (*result)->model.draws[1] = model->draws[1];
        if (!copy_store(&(*result)->model.store, &model->store))
            status = out_of_memory(error, "the state");
        model->is_running = false;
    }
    if (status && result) {
        NAMED(stream_destroy)(*result);
        *result = NULL;
    }
    return status;
}
