// Runs one warp-wide instruction on registers that the test chooses. Each array has a row for each lane.
#include "cuda/chunked/instructions.h"

struct MmaArguments {
    const uint32_t (*left)[4];
    const uint32_t (*right)[2];
    float (*sums)[4];
};

KERNEL(32) probe_mma(const MmaArguments x) {
    const int lane = thread_index();
    mma(x.sums[lane], x.left[lane], x.right[lane][0], x.right[lane][1]);
}

struct MoveArguments {
    const uint32_t (*rows)[4];
    uint32_t (*loaded)[4];
    uint32_t (*loaded_transposed)[4];
    uint32_t (*moved)[4];
};

KERNEL(32) probe_moves(const MoveArguments x) {
    const int lane = thread_index();
    load_matrices(x.loaded[lane], x.rows[lane]);
    load_matrices_transposed(x.loaded_transposed[lane], x.rows[lane]);
    for (int m = 0; m < 4; ++m) x.moved[lane][m] = transpose_matrix(x.loaded[lane][m]);
}
