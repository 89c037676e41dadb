// Queues many copies. A prompt has over ten thousand, and calling the driver from Python takes as long as each does.
// CUDA's own call for a batch is known to hang on Blackwell cards.
#include "native.h"

typedef int (*copy_fn)(int64_t target, int64_t source, size_t num_bytes, void *stream);

// `copies` has a target, a source and a size for each. Returns the driver's first error.
int strata_queue_copies(copy_fn copy, const int64_t *copies, int64_t count, void *stream) {
    int error = 0;
    for (; count-- && !error; copies += 3) error = copy(copies[0], copies[1], copies[2], stream);
    return error;
}
