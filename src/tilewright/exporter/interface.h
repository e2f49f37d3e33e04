/* The model ${name}, compiled by Tilewright. example.c shows the whole use.
 *
${signature}
 */
#ifndef TW_${name}_H
#define TW_${name}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* All exported models share these types. */
#ifndef TILEWRIGHT_TYPES
#define TILEWRIGHT_TYPES

typedef enum tw_status {
    TW_OK = 0,
    TW_BAD_ARGUMENT = 1,    /* such as a null pointer */
    TW_WRONG_SIZE = 2,
    TW_BAD_WEIGHTS = 3,     /* the file is missing, cut off, damaged, or from another export */
    TW_UNSUPPORTED_CPU = 4,
    TW_OUT_OF_MEMORY = 5,   /* or of threads */
    TW_BAD_INDEX = 6,       /* an input holds an index that is out of range */
    TW_BUSY = 7             /* another thread is running this model */
} tw_status;

/* Receives the cause of a failure, in UTF-8. A pointer to it may always be null. */
typedef struct tw_error {
    char message[512];
} tw_error;

/* An input or an output, as the model declares it. */
typedef struct tw_info {
    const char *name;
    const char *dtype;             /* as NumPy spells it, such as "float32" */
    size_t element_bytes;
    size_t rank;                   /* of an output whose rank varies, the greatest */
    const int64_t *shape;          /* -1 for a size that is given at run time */
    const char *const *size_names; /* of those sizes, and null for the others */
} tw_info;

/* An array in row-major order. */
typedef struct tw_tensor {
    const void *data;
    size_t bytes;
    size_t rank;
    const int64_t *shape;
} tw_tensor;

#endif

typedef struct tw_${name}_model tw_${name}_model;

/* Loads the weights, whose path is in UTF-8. With 0 threads, it takes one for each usable core. */
tw_status tw_${name}_create(
    const char *weights_path, int threads, tw_${name}_model **model, tw_error *error);

/* Each gives an array that lasts as long as the library, and stores its length in `count`. */
const tw_info *tw_${name}_inputs(size_t *count);
const tw_info *tw_${name}_outputs(size_t *count);

/* Fills `outputs`. Their memory is the model's, and is good until the next run has read its inputs,
 * so an output may be the next run's input. */
tw_status tw_${name}_run(
    tw_${name}_model *model,
    const tw_tensor *inputs, size_t input_count,
    tw_tensor *outputs, size_t output_count,
    tw_error *error);

/* Ends the model's threads and frees its memory. A null pointer is ignored. */
void tw_${name}_destroy(tw_${name}_model *model);

${streams}#ifdef __cplusplus
}
#endif

#endif
