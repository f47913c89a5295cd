// One call of a fused kernel, on a CPU or a GPU. ops/fused/kernels.py fills it, field for field.
//
// A formula is written once, against a Tile: some consecutive rows (tokens) of one sample, and one group of channels,
// which is what a sum runs over. cpu/fused.cpp and cuda/fused.cu each define a Tile, with these members:
//
//   Real, Vec                 the arithmetic's type, and some neighboring channels of it
//   vectors, size             how many Vecs of the group this thread holds, and the group's number of channels
//   sample, first, end, row   the tile's rows are [first, end), counted over all samples; move_to(row) picks one
//   option(i)                 the formula's switches, which are compile-time constants on a GPU
//   in, d_out, parameter      load a Vec, of `row` unless another is given; 16-bit arrays are converted to Real
//   set_out, set_d_in         store one, rounded once; nothing happens if the array is null
//   prefetch_in, _d_out       prefetch another row
//   add_d_parameter           adds to the tile's partial sum of a parameter's gradient
//   values(i)                 temporary storage for one row of the group
//   sum(f), largest(f)        reduce f(v) over the group, without the channels that pad it
#pragma once

constexpr int kMostArrays = 8, kMostTemporaries = 5;

struct FusedCall {
    int64_t samples, length, width, tile_rows, tiles_per_sample;
    const void* inputs[kMostArrays];      // backward gets what the formula kept
    const void* parameters[kMostArrays];  // each [width] of Real
    void* outputs[kMostArrays];           // backward reads their gradients here
    void* d_inputs[kMostArrays];
    void* partial_sums;  // [tiles, parameters, width] of Real, or null: the caller adds them up, in a fixed order
    void* per_row[4];    // arrays with one or two numbers for each row
    double constants[2];
};

// The default requirements of a formula on its Tile.
struct Formula {
    static constexpr bool kWalksRows = false;  // it goes through the tile's rows itself, and is called once
    static constexpr bool kLongRows = false;   // a row is too long for a GPU's registers, and is overwritten in place
};

template <class T, class Function>
DEVICE auto mean_of(T& t, const Function& term) {
    return t.sum(term) * t.inverse_size;
}

#define EACH_VECTOR(v) for (int v = 0; v < t.vectors; ++v)
