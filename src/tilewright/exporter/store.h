/* The state of one stream: what `runtime/store.py` does, without Python.
 *
 * Caches come from calloc, whose large blocks take no memory until they are written.
 */

typedef struct Buffer {
    char *memory;
    int64_t rows; /* that it has room for */
} Buffer;

typedef struct Store {
    bool has_run;
    int64_t length, open_sizes[SOURCE_COUNT + 1];
    int64_t capacity; /* -1 until all the caches have the same */
    Buffer buffers[CACHE_COUNT + 1];
    /* A mark is 0, or the number, from 1, of the cache's row that its entry has saved. */
    int64_t journal_length, *marks;
    char *saved[JOURNAL_COUNT + 1];
    Slot swapped[SWAPPED_COUNT + 1];
    int64_t swapped_shapes[SWAPPED_COUNT + 1][MOST_AXES];
} Store;

/* Growing by a share of the length keeps the cost of moving in proportion to it. */
static int64_t with_room(int64_t rows) { return rows + rows / 2 + SPARE_ROWS; }

static int64_t first_size(const Store *store, const Carried *tensor, size_t axis) {
    int64_t size = tensor->shape[axis];
    return size < 0 ? store->open_sizes[-1 - size] : size;
}

/* Of the sizes on some axes, and a factor. It is negative if it has overflowed. */
static int64_t
product(const Store *store, const Carried *tensor, size_t start, size_t stop, int64_t factor) {
    for (size_t axis = start; axis < stop && factor >= 0; axis++)
        if (__builtin_mul_overflow(factor, first_size(store, tensor, axis), &factor))
            return -1;
    return factor;
}

static int64_t row_bytes(const Store *store, const Carried *cache) {
    return product(store, cache, cache->axis + 1, cache->rank, cache->element_bytes);
}

static void *zeros(int64_t count, int64_t bytes) {
    if (count < 0 || bytes < 0)
        return NULL;
    return count && bytes ? calloc((size_t)count, (size_t)bytes) : calloc(1, 1);
}

static void drop_journal(Store *store) {
    free(store->marks);
    store->marks = NULL;
    for (size_t number = 0; number < JOURNAL_COUNT; number++) {
        free(store->saved[number]);
        store->saved[number] = NULL;
    }
}

static void empty_store(Store *store) {
    drop_journal(store);
    for (size_t number = 0; number < CACHE_COUNT; number++)
        free(store->buffers[number].memory);
    for (size_t number = 0; number < SWAPPED_COUNT; number++)
        release(store->swapped[number].memory);
    memset(store, 0, sizeof *store);
}

/* Of an empty store, whose open sizes are set. */
static bool start_store(Store *store) {
    store->capacity = -1;
    for (size_t number = 0; number < SWAPPED_COUNT; number++) {
        const Carried *tensor = &swapped_tensors[number];
        int64_t bytes = product(store, tensor, 0, tensor->rank, tensor->element_bytes);
        if (!reserve(&store->swapped[number], bytes))
            return false;
        memset(store->swapped[number].memory, 0, (size_t)bytes);
        for (size_t axis = 0; axis < tensor->rank; axis++)
            store->swapped_shapes[number][axis] = first_size(store, tensor, axis);
    }
    return true;
}

/* New memory, with the old rows. */
static Buffer moved(const Store *store, const Carried *cache, Buffer old, int64_t capacity) {
    int64_t rows = cache->grows ? capacity : first_size(store, cache, cache->axis);
    int64_t row = row_bytes(store, cache), kept = cache->grows ? store->length : rows;
    Buffer buffer = {zeros(product(store, cache, 0, cache->axis, rows), row), rows};
    int64_t runs = buffer.memory && old.memory ? product(store, cache, 0, cache->axis, 1) : 0;
    for (int64_t run = 0; run < runs; run++)
        memcpy(buffer.memory + run * rows * row, old.memory + run * old.rows * row, (size_t)(kept * row));
    return buffer;
}

/* One cache at a time, so that little memory is held twice. */
static bool grow_caches(Store *store, int64_t rows) {
    int64_t capacity = with_room(rows);
    store->capacity = -1;
    for (size_t number = 0; number < CACHE_COUNT; number++) {
        Buffer old = store->buffers[number];
        if (old.memory && !caches[number].grows)
            continue;
        Buffer buffer = moved(store, &caches[number], old, capacity);
        if (!buffer.memory)
            return false;
        store->buffers[number] = buffer;
        free(old.memory);
    }
    store->capacity = capacity;
    return true;
}

static bool start_journal(Store *store, int64_t entries) {
    if (store->marks && store->journal_length == entries) {
        memset(store->marks, 0, (size_t)entries * JOURNAL_COUNT * sizeof *store->marks);
        return true;
    }
    drop_journal(store);
    store->journal_length = entries;
    for (size_t number = 0; number < JOURNAL_COUNT; number++)
        if (!(store->saved[number] = zeros(entries, row_bytes(store, &caches[journaled[number]]))))
            return false;
    return (store->marks = zeros(entries, JOURNAL_COUNT * sizeof *store->marks));
}

/* `needs` are the rows and the journal length that a run has been measured to take. */
static bool prepare_store(Store *store, const int64_t *needs) {
    int64_t rows = needs[0] > store->length ? needs[0] : store->length;
    return (rows <= store->capacity || grow_caches(store, rows)) && start_journal(store, needs[1]);
}

static void give_sizes(const Store *store, int64_t *sizes) {
    sizes[0] = store->length;
    sizes[1] = store->capacity < 0 ? 0 : store->capacity;
    sizes[2] = store->journal_length;
}

/* Returns the place after them. */
static void **give_buffers(const Store *store, void **buffer) {
    for (size_t number = 0; number < CACHE_COUNT; number++)
        *buffer++ = store->buffers[number].memory;
    for (size_t number = 0; number < JOURNAL_COUNT; number++)
        *buffer++ = store->marks + number * (size_t)store->journal_length;
    for (size_t number = 0; number < JOURNAL_COUNT; number++)
        *buffer++ = store->saved[number];
    return buffer;
}

static void undo_failure(const Store *store) {
    const int64_t *mark = store->marks;
    for (size_t number = 0; number < JOURNAL_COUNT; number++) {
        int64_t row = row_bytes(store, &caches[journaled[number]]);
        char *cache = store->buffers[journaled[number]].memory;
        for (int64_t entry = 0; entry < store->journal_length; entry++, mark++)
            if (*mark)
                memcpy(cache + (*mark - 1) * row, store->saved[number] + entry * row, (size_t)row);
    }
}

/* Into an empty store. */
static bool copy_store(Store *copy, const Store *store) {
    if (!store->has_run)
        return true;
    copy->has_run = true;
    copy->length = store->length;
    copy->capacity = with_room(store->length);
    memcpy(copy->open_sizes, store->open_sizes, sizeof store->open_sizes);
    memcpy(copy->swapped_shapes, store->swapped_shapes, sizeof store->swapped_shapes);
    for (size_t number = 0; number < CACHE_COUNT; number++) {
        copy->buffers[number] = moved(store, &caches[number], store->buffers[number], copy->capacity);
        if (!copy->buffers[number].memory)
            return false;
    }
    for (size_t number = 0; number < SWAPPED_COUNT; number++) {
        Slot slot = store->swapped[number];
        if (!reserve(&copy->swapped[number], (int64_t)slot.capacity))
            return false;
        memcpy(copy->swapped[number].memory, slot.memory, slot.capacity);
    }
    return true;
}
