/* Misuses the model "first", and runs it beside "second". Each adds to a float32[n, 2]: the first
 * adds an entry of its table, and the second 100. Prints each refusal's message. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "first.h"
#include "second.h"

static tw_error error;
#define EXPECT(status, call) (assert((call) == (status)), puts(error.message))

int main(void) {
    tw_first_model *first = (void *)&error;
    tw_second_model *second;
    EXPECT(TW_BAD_ARGUMENT, tw_first_create(NULL, 0, &first, &error));
    assert(!first);
    EXPECT(TW_BAD_ARGUMENT, tw_first_create("first.weights", 0, NULL, &error));
    EXPECT(TW_BAD_ARGUMENT, tw_first_create("first.weights", -1, &first, &error));
    const char *files[] = {"absent", "cut", "empty", "damaged", "second.weights", "first.h", "."};
    for (int number = 0; number < 7; number++)
        EXPECT(TW_BAD_WEIGHTS, tw_first_create(files[number], 2, &first, &error));
    assert(tw_first_create("absent", 0, &first, NULL) == TW_BAD_WEIGHTS);
    tw_first_destroy(NULL);
    assert(!tw_first_create("first.weights", 2, &first, &error));
    assert(!tw_second_create("second.weights", 2, &second, &error));

    const tw_info *info = tw_first_inputs(NULL);
    puts(info->name);
    assert(info->shape[0] == -1 && info->shape[1] == 2 && !info->size_names[1]);
    puts(info->size_names[0]);

    float values[] = {1, 2, 3, 4, 5, 6};
    int64_t rows[] = {0, 1, 2}, shape[] = {3, 2}, other[] = {2, 3}, negative[] = {-3, 2};
    int64_t huge[] = {1ll << 62, 2}, beyond[] = {0, 9, 0};
    tw_tensor good[] = {{values, 24, 2, shape}, {rows, 24, 1, shape}}, output;
    EXPECT(TW_BAD_ARGUMENT, tw_first_run(NULL, good, 2, &output, 1, &error));
    EXPECT(TW_BAD_ARGUMENT, tw_first_run(first, NULL, 2, &output, 1, &error));
    EXPECT(TW_BAD_ARGUMENT, tw_first_run(first, good, 2, NULL, 1, &error));
    EXPECT(TW_BAD_ARGUMENT, tw_first_run(first, good, 1, &output, 1, &error));
    struct { tw_status status; tw_tensor inputs[2]; } cases[] = {
        {TW_BAD_ARGUMENT, {{NULL, 24, 2, shape}, good[1]}},
        {TW_BAD_ARGUMENT, {{values, 24, 2, NULL}, good[1]}},
        {TW_BAD_ARGUMENT, {{(char *)values + 1, 24, 2, shape}, good[1]}},
        {TW_WRONG_SIZE, {{values, 24, 1, shape}, good[1]}},
        {TW_WRONG_SIZE, {{values, 20, 2, shape}, good[1]}},
        {TW_WRONG_SIZE, {{values, 24, 2, other}, good[1]}},
        {TW_WRONG_SIZE, {{values, 24, 2, negative}, good[1]}},
        {TW_WRONG_SIZE, {{values, 0, 2, huge}, good[1]}},
        {TW_WRONG_SIZE, {good[0], {rows, 16, 1, other}}},
        {TW_BAD_INDEX, {good[0], {beyond, 24, 1, shape}}},
    };
    for (int number = 0; number < 10; number++)
        EXPECT(cases[number].status, tw_first_run(first, cases[number].inputs, 2, &output, 1, &error));

    /* The first model also reverses the rows, so it could not work in place. */
    for (int turn = 0; turn < 4; turn++) {
        assert(!tw_first_run(first, good, 2, &output, 1, &error));
        good[0] = output;
    }
    assert(!tw_second_run(second, good, 1, &output, 1, &error));
    float expected[] = {181, 182, 183, 184, 185, 186};
    assert(output.bytes == sizeof expected && !memcmp(output.data, expected, output.bytes));
    tw_first_destroy(first);
    tw_second_destroy(second);
    return 0;
}
