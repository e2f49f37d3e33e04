/* The runtime of an exported model: what `runtime/executable.py` does, without Python.
 *
 * sources.py writes the two headers that are particular to a model: interface.h, and tables.h.
 */
#define _GNU_SOURCE
#include "system.h"

#include <stdatomic.h>

#ifdef _WIN32
/* Code that has floats refers to this, and only Microsoft's C library brings it. */
__declspec(selectany) int _fltused = 1;
#endif

#ifdef IS_DLL
#define PUBLIC __declspec(dllexport)
#pragma clang diagnostic ignored "-Wdll-attribute-on-redeclaration"
#else
#define PUBLIC
#endif
#include "interface.h"

/* runtime/abi.py defines these, and the table that `measure` fills. tables.h checks the context. */
typedef struct Slot {
    void *memory;
    uint64_t capacity;
} Slot;

typedef struct Context Context;
struct Context {
    void (*parallel)(void);
    void *pool;
    int64_t threads;
    char *shared_scratch, *thread_scratch;
    int64_t thread_scratch_stride;
    int64_t *ticks;
    int64_t error, step;
    Slot *heap;
    void (*grow)(Context *, int64_t, int64_t);
    void *device;
    const int64_t *alarm;
    void *attend, *owner;
};

typedef void Entry(Context *, void **buffers, const int64_t *sizes);
enum { BROKEN_REQUIREMENT, ARENA_BYTES, SHARED_SCRATCH_BYTES, THREAD_SCRATCH_BYTES, DIMENSIONS };

typedef struct Weight {
    int64_t file_offset, bytes;
    uint64_t checksum;
} Weight;

/* One program of the model. */
typedef struct Version {
    Entry *measure, *run;
    const size_t *weights; /* by their positions among the variant's */
    size_t weight_count, step_count, size_count;
    bool draws;
    const int *const *size_numbers; /* by input and axis */
    const size_t *output_ranks;     /* the greatest that each may have */
    const char *const *requirements;
    const char *const *const *nodes, *const *const *messages; /* by step */
} Version;

/* The model as compiled for one instruction set. The first version that fits a run serves it. */
typedef struct Variant {
    const char *instructions;
    Features features;
    const Weight *weights;
    const Version *versions;
    size_t weight_count, version_count;
} Variant;

/* runtime/state.py describes these. A size of -1 - n is that which the nth source gives. */
typedef struct Carried {
    int64_t element_bytes;
    size_t rank;
    const int64_t *shape;
    size_t axis;
    bool grows;
} Carried;

typedef struct Source {
    size_t input, axis;
    bool is_binding; /* on later runs */
} Source;

typedef struct Supply {
    size_t input;
    bool is_mask; /* or else positions */
    uint64_t one; /* as its bits */
} Supply;

#include "tables.h"

/* runtime/pool.ll defines these. */
int64_t NAMED(pool_bytes)(int64_t threads);
void *NAMED(pool_create)(
    void *memory, int (*wait)(Thread *, int64_t, int), void (*wake)(Thread *),
    void (*nap)(Context *), int64_t cores);
void *NAMED(pool_add_seat)(void *pool, int64_t number, Thread *thread);
void NAMED(pool_parallel)(void), NAMED(pool_worker)(void *seat);

enum { MOST_THREADS = 1024, NO_AXIS = -1, STREAM_SIZES = 3, MEASURED_NEEDS = 2 };

/* Makes room, without keeping the content. A size that has overflowed is negative. */
static bool reserve(Slot *slot, int64_t bytes) {
    if (bytes < 0)
        return false;
    if (!slot->memory || (uint64_t)bytes > slot->capacity) {
        release(slot->memory);
        slot->memory = allocate((size_t)bytes);
        slot->capacity = slot->memory ? (uint64_t)bytes : 0;
    }
    return slot->memory;
}

#include "store.h"

typedef struct Output {
    Slot slot, spare;
    /* Where the data decides the shape, the run writes a heap slot's number and the shape here. */
    int64_t description[1 + MOST_AXES];
    int64_t shapes[2][MOST_AXES]; /* by turns, since an input may still point to the last one */
    bool is_described;
} Output;

typedef struct NAMED(model) {
    Context context; /* first, so that `grow` finds the model */
    const Variant *variant;
    char **weight_places;
    /* The arena, the inputs, any state of the random operators, the outputs, any caches with their
     * journals, and the weights. */
    void *buffers[1 + INPUT_COUNT + 1 + OUTPUT_COUNT + CACHE_COUNT + 2 * JOURNAL_COUNT + MOST_WEIGHTS];
    int64_t table[DIMENSIONS + OUTPUT_COUNT * MOST_AXES + MEASURED_NEEDS + MOST_STEPS];
    int64_t sizes[MOST_SIZES + 1];
    uint64_t draws[2]; /* random bits, and the number of the run */
    Slot heap[MOST_HEAP_SLOTS];
    Slot weights, arena;
    Output outputs[OUTPUT_COUNT];
    Store store;
    Slot supplied[SUPPLY_COUNT + 1];
    int64_t supplied_shapes[SUPPLY_COUNT + 1][2];
    void *pool_memory;
    Thread *threads;
    int started_threads, turn;
    bool lacked_memory;
    bool had_unequal_sizes; /* that share a name */
    atomic_bool is_running;
} Model;

__attribute__((format(printf, 3, 4)))
static tw_status fail(tw_error *error, tw_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (error)
        format_text(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return status;
}

static tw_status out_of_memory(tw_error *error, const char *purpose) {
    return fail(error, TW_OUT_OF_MEMORY, "There is not enough memory for %s.", purpose);
}

static void grow(Context *context, int64_t number, int64_t bytes) {
    Slot *slot = &context->heap[number], larger = {0};
    /* Doubling keeps a loop that appends to a slot linear. */
    int64_t doubled = 2 * (int64_t)slot->capacity;
    if (bytes < 0 || !reserve(&larger, bytes > doubled ? bytes : doubled)) {
        ((Model *)context)->lacked_memory = true;
        return;
    }
    if (slot->capacity)
        memcpy(larger.memory, slot->memory, slot->capacity);
    release(slot->memory);
    *slot = larger;
}

static int64_t byte_count(const tw_info *info, size_t rank, const int64_t *shape) {
    int64_t bytes = (int64_t)info->element_bytes;
    for (size_t axis = 0; axis < rank; axis++)
        if (shape[axis] < 0 || __builtin_mul_overflow(bytes, shape[axis], &bytes))
            return -1;
    return bytes;
}

/* Creating */

static const Variant *best_variant(void) {
    Features here = features_here();
    for (const Variant *variant = variants; variant < variants + VARIANT_COUNT; variant++) {
        Features needed = variant->features;
        if (!(needed.leaf1 & ~here.leaf1) && !(needed.leaf7 & ~here.leaf7) &&
            !(needed.extensions & ~here.extensions) &&
            !(needed.saved_registers & ~here.saved_registers))
            return variant;
    }
    return NULL;
}

static uint64_t checksum(const uint64_t *words, int64_t bytes) {
    uint64_t sum = 0;
    for (int64_t position = 0; position < bytes / 8; position++)
        sum += words[position];
    return sum;
}

/* What is wrong with the file, or null. */
static const char *read_weights(Model *model, FILE *file) {
    char header[sizeof weights_header - 1] = {0};
    size_t count = fread(header, 1, sizeof header, file);
    if (memcmp(header, weights_header, count < MAGIC_BYTES ? count : MAGIC_BYTES) || ferror(file))
        return "is not a file of Tilewright's weights";
    if (memcmp(header, weights_header, count))
        return "belongs to another export";
    if (!seek(file, 0, SEEK_END) || tell(file) < WEIGHTS_FILE_BYTES)
        return "is cut off";
    char *place = model->weights.memory;
    for (size_t number = 0; number < model->variant->weight_count; number++) {
        Weight weight = model->variant->weights[number];
        if (!seek(file, weight.file_offset, SEEK_SET) ||
            fread(place, 1, (size_t)weight.bytes, file) != (size_t)weight.bytes ||
            checksum((uint64_t *)place, weight.bytes) != weight.checksum)
            return "is damaged";
        model->weight_places[number] = place;
        place += weight.bytes;
    }
    return NULL;
}

static tw_status load_weights(Model *model, const char *path, tw_error *error) {
    int64_t bytes = 0;
    for (size_t number = 0; number < model->variant->weight_count; number++)
        bytes += model->variant->weights[number].bytes;
    if (!reserve(&model->weights, bytes))
        return out_of_memory(error, "the weights");
    FILE *file = open_file(path);
    if (!file)
        return fail(error, TW_BAD_WEIGHTS, "Cannot read %s: %s.", path, strerror(errno));
    const char *fault = read_weights(model, file);
    fclose(file);
    if (!fault)
        return TW_OK;
    const char *advice = "Copy the file that was exported with this library.";
    return fail(error, TW_BAD_WEIGHTS, "%s %s. %s", path, fault, advice);
}

static void work(Thread *thread) { NAMED(pool_worker)(thread->seat); }

static void give_way(Context *context) { (void)context, nap(); }

static int wait_for_work(Thread *thread, int64_t microseconds, int is_interruptible) {
    (void)microseconds, (void)is_interruptible;
    sleep_until_woken(thread);
    return thread->is_dismissed ? DISMISSED : 1;
}

static void set_up_context(Model *model, void *pool, int64_t threads) {
    static const int64_t never_due = 0;
    model->context = (Context){
        .parallel = NAMED(pool_parallel), .pool = pool, .threads = threads, .heap = model->heap,
        .grow = grow, .alarm = &never_due};
}

static tw_status start_pool(Model *model, int threads, tw_error *error) {
    model->threads = calloc((size_t)threads, sizeof(Thread));
    model->pool_memory = calloc(1, (size_t)NAMED(pool_bytes)(threads));
    if (!model->threads || !model->pool_memory)
        return out_of_memory(error, "the threads");
    void *pool = NAMED(pool_create)(model->pool_memory, wait_for_work, wake, give_way, usable_cores());
    set_up_context(model, pool, threads);
    for (int number = 1; number < threads; number++) { /* the caller is the first */
        Thread *thread = &model->threads[number];
        thread->seat = NAMED(pool_add_seat)(pool, number, thread);
        if (!start_thread(thread))
            return fail(error, TW_OUT_OF_MEMORY, "The system allows only %d threads.", number);
        model->started_threads = number;
    }
    return TW_OK;
}

static tw_status prepare(Model *model, const char *weights_path, int threads, tw_error *error) {
    model->weight_places = calloc(model->variant->weight_count + 1, sizeof(char *));
    if (!model->weight_places)
        return out_of_memory(error, "the model");
    tw_status status = load_weights(model, weights_path, error);
    return status ? status : start_pool(model, threads, error);
}

static void release_working_memory(Model *model) {
    for (size_t number = 0; number < MOST_HEAP_SLOTS; number++)
        release(model->heap[number].memory);
    for (size_t number = 0; number < OUTPUT_COUNT; number++) {
        release(model->outputs[number].slot.memory);
        release(model->outputs[number].spare.memory);
    }
    for (size_t number = 0; number < SUPPLY_COUNT; number++)
        release(model->supplied[number].memory);
    release(model->arena.memory);
    empty_store(&model->store);
}

PUBLIC void NAMED(destroy)(Model *model) {
    if (!model)
        return;
    for (int number = 1; number <= model->started_threads; number++) {
        model->threads[number].is_dismissed = true;
        wake(&model->threads[number]);
    }
    for (int number = 1; number <= model->started_threads; number++)
        join(&model->threads[number]);
    release_working_memory(model);
    release(model->weights.memory);
    free(model->pool_memory);
    free(model->threads);
    free(model->weight_places);
    free(model);
}

PUBLIC tw_status
NAMED(create)(const char *weights_path, int threads, Model **result, tw_error *error) {
    if (result)
        *result = NULL;
    if (!weights_path || !result)
        return fail(error, TW_BAD_ARGUMENT, "The %s is null.", result ? "path" : "model's address");
    if (threads < 0 || threads > MOST_THREADS)
        return fail(error, TW_BAD_ARGUMENT, "Ask for 0 to %d threads, not %d.", MOST_THREADS, threads);
    const Variant *variant = best_variant();
    if (!variant)
        return fail(
            error, TW_UNSUPPORTED_CPU,
            "The model needs %s, which this CPU lacks. Export it for an older one, with -mcpu.",
            variants[VARIANT_COUNT - 1].instructions);
    if (!obtain_permissions(variant->features))
        return fail(
            error, TW_UNSUPPORTED_CPU,
            "Linux refuses this process AMX's tile registers (error %d). They need Linux 5.16 and "
            "large signal stacks. Provide those, or export the model without AMX in -mattr.",
            errno);
    Model *model = calloc(1, sizeof *model);
    if (!model)
        return out_of_memory(error, "the model");
    model->variant = variant;
    int wanted = threads ? threads : usable_cores();
    tw_status status = prepare(model, weights_path, wanted < MOST_THREADS ? wanted : MOST_THREADS, error);
    if (status)
        NAMED(destroy)(model);
    else
        *result = model;
    return status;
}

PUBLIC const tw_info *NAMED(inputs)(size_t *count) {
    if (count)
        *count = SHOWN_INPUT_COUNT;
    return input_infos;
}

PUBLIC const tw_info *NAMED(outputs)(size_t *count) {
    if (count)
        *count = SHOWN_OUTPUT_COUNT;
    return output_infos;
}

/* Running */

static tw_status check_input(size_t number, const tw_tensor *input, tw_error *error) {
    const tw_info *info = &input_infos[number];
    const char *name = info->name;
    if ((!input->data && input->bytes) || (!input->shape && input->rank))
        return fail(error, TW_BAD_ARGUMENT, "The data or the shape of input '%s' is null.", name);
    if ((uintptr_t)input->data % info->element_bytes)
        return fail(error, TW_BAD_ARGUMENT, "Input '%s' is not aligned for %s.", name, info->dtype);
    if (input->rank != info->rank)
        return fail(
            error, TW_WRONG_SIZE, "Input '%s' must have %zu axes, not %zu.", name, info->rank,
            input->rank);
    for (size_t axis = 0; axis < info->rank; axis++) {
        long long size = input->shape[axis];
        if (size < 0 || size > SIZE_LIMIT)
            return fail(error, TW_WRONG_SIZE, "Axis %zu of input '%s' cannot be %lld.", axis, name, size);
    }
    return TW_OK;
}

static tw_status bind_input(
    Model *model, const Version *version, size_t number, const tw_tensor *input, tw_error *error) {
    const tw_info *info = &input_infos[number];
    const char *name = info->name;
    tw_status status = check_input(number, input, error);
    if (status)
        return status;
    for (size_t axis = 0; axis < info->rank; axis++) {
        long long size = input->shape[axis], wanted = info->shape[axis];
        if (wanted < 0) {
            int64_t *open = &model->sizes[version->size_numbers[number][axis]];
            wanted = *open = *open < 0 ? size : *open;
        }
        model->had_unequal_sizes |= size != wanted && info->shape[axis] < 0;
        if (size != wanted)
            return fail(
                error, TW_WRONG_SIZE, "Axis %zu of input '%s' must be %lld%s, not %lld.", axis, name,
                wanted, info->shape[axis] < 0 ? ", as in an axis before it" : "", size);
    }
    long long bytes = byte_count(info, input->rank, input->shape);
    if (bytes < 0 || (size_t)bytes != input->bytes)
        return fail(
            error, TW_WRONG_SIZE, "Input '%s' has %zu bytes, which does not fit its shape and %s.",
            name, input->bytes, info->dtype);
    model->buffers[1 + number] = (void *)input->data;
    return TW_OK;
}

static bool holds_an_input(const Slot *slot, const tw_tensor *inputs) {
    for (size_t number = 0; number < INPUT_COUNT; number++)
        if ((uintptr_t)inputs[number].data - (uintptr_t)slot->memory < slot->capacity)
            return true;
    return false;
}

static tw_status
provide_memory(Model *model, const Version *version, const tw_tensor *inputs, tw_error *error) {
    const int64_t *table = model->table, *dimensions = table + DIMENSIONS;
    Context *context = &model->context;
    int64_t scratch_start = table[ARENA_BYTES] + table[SHARED_SCRATCH_BYTES];
    if (!reserve(&model->arena, scratch_start + context->threads * table[THREAD_SCRATCH_BYTES]))
        return out_of_memory(error, "the intermediate tensors");
    char *arena = model->buffers[0] = model->arena.memory;
    context->shared_scratch = arena + table[ARENA_BYTES];
    context->thread_scratch = arena + scratch_start;
    context->thread_scratch_stride = table[THREAD_SCRATCH_BYTES];
    void **buffer = model->buffers + 1 + INPUT_COUNT;
    if (version->draws)
        *buffer++ = model->draws;
    for (size_t number = 0; number < OUTPUT_COUNT; number++) {
        Output *output = &model->outputs[number];
        if (holds_an_input(&output->slot, inputs)) {
            Slot taken = output->slot;
            output->slot = output->spare;
            output->spare = taken;
        }
        size_t rank = version->output_ranks[number];
        int64_t *shape = output->shapes[model->turn];
        output->is_described = false;
        for (size_t axis = 0; axis < rank; axis++)
            output->is_described |= (shape[axis] = *dimensions++) < 0;
        if (!output->is_described && !reserve(&output->slot, byte_count(&output_infos[number], rank, shape)))
            return out_of_memory(error, "an output");
        *buffer++ = output->is_described ? output->description : output->slot.memory;
    }
    buffer = give_buffers(&model->store, buffer);
    for (size_t number = 0; number < version->weight_count; number++)
        *buffer++ = model->weight_places[version->weights[number]];
    return TW_OK;
}

static tw_status hand_over(Model *model, const Version *version, tw_tensor *results, tw_error *error) {
    for (size_t number = 0; number < OUTPUT_COUNT; number++) {
        Output *output = &model->outputs[number];
        size_t rank = version->output_ranks[number];
        int64_t *shape = output->shapes[model->turn];
        if (output->is_described)
            memcpy(shape, output->description + 1, rank * sizeof *shape);
        for (; rank && *shape == NO_AXIS; rank--)
            shape++;
        int64_t bytes = byte_count(&output_infos[number], rank, shape);
        if (!reserve(&output->slot, bytes))
            return out_of_memory(error, "an output");
        if (output->is_described && bytes)
            memcpy(output->slot.memory, model->heap[output->description[0]].memory, (size_t)bytes);
        results[number] = (tw_tensor){output->slot.memory, (size_t)bytes, rank, shape};
    }
    model->turn ^= 1;
    return TW_OK;
}

/* A model with state takes the sizes of its stream last. */
static int64_t measure(Model *model, const Version *version) {
    if (HAS_STATE)
        give_sizes(&model->store, model->sizes + version->size_count - STREAM_SIZES);
    model->table[BROKEN_REQUIREMENT] = model->context.error = model->lacked_memory = 0;
    version->measure(&model->context, (void *[]){model->table}, model->sizes);
    return model->table[BROKEN_REQUIREMENT];
}

static bool provide_state(Model *model, const Version *version) {
    const int64_t *needs = model->table + DIMENSIONS;
    for (size_t number = 0; number < OUTPUT_COUNT; number++)
        needs += version->output_ranks[number];
    return prepare_store(&model->store, needs);
}

static tw_status execute(Model *model, const Version *version, tw_tensor *outputs, tw_error *error) {
    Context *context = &model->context;
    version->run(context, model->buffers, model->sizes);
    if (context->error < 0)
        return fail(error, TW_WRONG_SIZE, "%s", version->requirements[-context->error - 1]);
    if (context->error >= FIRST_MESSAGE)
        return fail(
            error, TW_BAD_INDEX, "%s",
            version->messages[context->step][context->error - FIRST_MESSAGE]);
    if (context->error)
        return fail(
            error, TW_BAD_INDEX, "Node '%s' was given an index that is out of range.",
            version->nodes[context->step][context->error - 1]);
    if (model->lacked_memory)
        return out_of_memory(error, "a tensor whose size comes from data");
    return hand_over(model, version, outputs, error);
}

static tw_status run_version(
    Model *model, const Version *version, const tw_tensor *inputs, tw_tensor *outputs,
    tw_error *error) {
    tw_status status;
    memset(model->sizes, -1, sizeof model->sizes);
    for (size_t number = 0; number < INPUT_COUNT; number++)
        if ((status = bind_input(model, version, number, &inputs[number], error)))
            return status;
    int64_t broken = measure(model, version);
    if (HAS_STATE && !broken) {
        if (!provide_state(model, version))
            return out_of_memory(error, "the state");
        broken = measure(model, version);
    }
    if (broken)
        return fail(error, TW_WRONG_SIZE, "%s", version->requirements[broken - 1]);
    if ((status = provide_memory(model, version, inputs, error)))
        return status;
    if ((status = execute(model, version, outputs, error)))
        undo_failure(&model->store);
    return status;
}

static tw_status run(Model *model, const tw_tensor *inputs, tw_tensor *outputs, tw_error *error) {
    const Variant *variant = model->variant;
    tw_error first, last; /* causes of failure; the fallback may make the first good */
    if (variant->versions->draws)
        model->draws[0] = nanoseconds() ^ (uint64_t)(uintptr_t)model << 16;
    model->had_unequal_sizes = false;
    tw_status status = run_version(model, &variant->versions[0], inputs, outputs, &first);
    bool falls_back = status == TW_WRONG_SIZE && variant->version_count > 1;
    if (falls_back)
        status = run_version(model, &variant->versions[1], inputs, outputs, &last);
    model->draws[1]++;
    if (falls_back && status == TW_WRONG_SIZE && model->had_unequal_sizes)
        return fail(error, status, "%s %s", last.message, first.message);
    return status ? fail(error, status, "%s", (falls_back ? &last : &first)->message) : TW_OK;
}

static tw_status claim(Model *model, tw_error *error) {
    if (!model)
        return fail(error, TW_BAD_ARGUMENT, "The stream is null.");
    if (atomic_exchange(&model->is_running, true))
        return fail(
            error, TW_BUSY, "The %s is running. Create one for each calling thread.",
            model->threads ? "model" : "stream");
    return TW_OK;
}

typedef tw_status Runner(Model *, const tw_tensor *inputs, tw_tensor *outputs, tw_error *);

static tw_status guarded(
    Runner *runner, Model *model, const tw_tensor *inputs, size_t input_count, tw_tensor *outputs,
    size_t output_count, tw_error *error) {
    if (!model || !outputs || (!inputs && input_count))
        return fail(error, TW_BAD_ARGUMENT, "The model, the inputs or the outputs are null.");
    if (input_count != SHOWN_INPUT_COUNT || output_count != SHOWN_OUTPUT_COUNT)
        return fail(
            error, TW_BAD_ARGUMENT, "The model has %d inputs and %d outputs, not %zu and %zu.",
            SHOWN_INPUT_COUNT, SHOWN_OUTPUT_COUNT, input_count, output_count);
    tw_status status = claim(model, error);
    if (status)
        return status;
    status = runner(model, inputs, outputs, error);
    model->is_running = false;
    return status;
}

#if HAS_STATE
#include "streams.h"
#else
#define run_afresh run
#endif

PUBLIC tw_status NAMED(run)(
    Model *model, const tw_tensor *inputs, size_t input_count, tw_tensor *outputs,
    size_t output_count, tw_error *error) {
    return guarded(run_afresh, model, inputs, input_count, outputs, output_count, error);
}
