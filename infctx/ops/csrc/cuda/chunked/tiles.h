// 16 x 16 matrices that are spread over the registers of a warp, and their one matmul: sums += X Y'.
//
// A tile has four 8 x 8 quadrants: top left, bottom left, top right, bottom right. Of each, lane l holds two neighbors
// in row l / 4. Sums and both operands share this layout, so the result of one matmul can feed the next.
#pragma once

#include "instructions.h"

constexpr int kTile = 16, kLanes = 32;

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
    T at[kCount];
};
using Piece = Vector<uint32_t, 4>;  // eight bf16 values

struct Tile {
    float at[8];
};
struct Packed {  // in bf16
    uint32_t at[4];
};
struct Split {  // the sum of two bf16 tiles, which keeps 16 bits of each value or more
    Packed high, low;
};

DEVICE int lane_index() { return thread_index() & 31; }
DEVICE int warp_index() { return thread_index() >> 5; }
// Where this lane's element e lies in its tile.
DEVICE int half_of(int e) { return e >> 1 & 1; }
DEVICE int row_of(int e) { return (lane_index() >> 2) + 8 * half_of(e); }
DEVICE int column_of(int e) { return 2 * (lane_index() & 3) + (e & 1) + 8 * (e >> 2); }
// The quadrant that takes the place of q in a transpose.
DEVICE int mirrored(int q) { return q >> 1 | (q & 1) << 1; }

template <class Element>
DEVICE Tile make_tile(Element element) {
    Tile tile;
    UNROLL for (int e = 0; e < 8; ++e) tile.at[e] = element(e);
    return tile;
}

DEVICE Tile operator+(const Tile& x, const Tile& y) {
    return make_tile([&](int e) { return x.at[e] + y.at[e]; });
}
DEVICE Tile operator-(const Tile& x, const Tile& y) {
    return make_tile([&](int e) { return x.at[e] - y.at[e]; });
}
DEVICE Tile operator*(const Tile& x, const Tile& y) {
    return make_tile([&](int e) { return x.at[e] * y.at[e]; });
}

DEVICE Packed pack(const Tile& x) {
    Packed packed;
    UNROLL for (int q = 0; q < 4; ++q) packed.at[q] = pack_pair(x.at[2 * q], x.at[2 * q + 1]);
    return packed;
}

DEVICE Tile unpack(const Packed& x) {
    return make_tile([&](int e) { return bits_float(e & 1 ? x.at[e >> 1] & 0xffff0000u : x.at[e >> 1] << 16); });
}
DEVICE Tile unpack(const Split& x) { return unpack(x.high) + unpack(x.low); }

DEVICE Split split(const Tile& x) {
    const Packed high = pack(x);
    return {high, pack(x - unpack(high))};
}

DEVICE Packed transpose(const Packed& x) {
    Packed transposed;
    UNROLL for (int q = 0; q < 4; ++q) transposed.at[mirrored(q)] = transpose_matrix(x.at[q]);
    return transposed;
}

// Masks select, so that whatever they drop cannot turn into a NaN. Bit c of `columns` stands for column c.
DEVICE bool has_column(uint32_t columns, int e) { return columns >> column_of(0) >> ((e & 1) + 8 * (e >> 2)) & 1; }

DEVICE Tile choose(uint32_t columns, const Tile& inside, const Tile& outside) {
    return make_tile([&](int e) { return has_column(columns, e) ? inside.at[e] : outside.at[e]; });
}

DEVICE Tile keep(uint32_t columns, const Tile& x) { return choose(columns, x, Tile{}); }

DEVICE Packed keep(uint32_t columns, Packed x) {
    UNROLL for (int q = 0; q < 4; ++q)
        x.at[q] &= (has_column(columns, 2 * q) ? 0xffffu : 0) | (has_column(columns, 2 * q + 1) ? 0xffff0000u : 0);
    return x;
}

DEVICE Split keep(uint32_t columns, const Split& x) { return {keep(columns, x.high), keep(columns, x.low)}; }

// sums += x y', in 2, 4 or 6 matrix instructions. The product of two low parts is too small to matter.
DEVICE void multiply(Tile& sums, const Packed& x, const Packed& y) {
    mma(sums.at, x.at, y.at[0], y.at[2]);
    mma(sums.at + 4, x.at, y.at[1], y.at[3]);
}
DEVICE void multiply(Tile& sums, const Packed& x, const Split& y) {
    multiply(sums, x, y.low);
    multiply(sums, x, y.high);
}
template <class Y>
DEVICE void multiply(Tile& sums, const Split& x, const Y& y) {
    multiply(sums, x.low, y);
    multiply(sums, x.high, y);
}
DEVICE void multiply(Tile& sums, const Split& x, const Split& y) {
    multiply(sums, x.low, y.high);
    multiply(sums, x.high, y);
}

// A bf16 tile in shared memory, as its left and right halves. A quadrant is 128 adjacent bytes: all banks once.
template <int kRows>
struct Halves {
    Piece at[2][kRows];
};
using Stored = Halves<kTile>;
struct StoredSplit {
    Stored high, low;
};

template <int kRows>
DEVICE void store(Halves<kRows>& to, const Packed& x) {
    UNROLL for (int q = 0; q < 4; ++q) to.at[q >> 1][row_of(2 * q)].at[lane_index() & 3] = x.at[q];
}
DEVICE void store(StoredSplit& to, const Split& x) {
    store(to.high, x.high);
    store(to.low, x.low);
}

// Both sides of a matmul get the same tile, but in the order of registers that saves the compiler from moving them.
template <bool kRight, bool kTransposed, int kRows>
DEVICE Packed load_operand(const Halves<kRows>& from) {
    const int matrix = lane_index() >> 3, quadrant = kRight == kTransposed ? matrix : mirrored(matrix);
    const Piece* row = &from.at[quadrant >> 1][8 * (quadrant & 1) + (lane_index() & 7)];
    Packed x;
    if constexpr (kTransposed) load_matrices_transposed(x.at, row);
    else load_matrices(x.at, row);
    return kRight ? Packed{{x.at[0], x.at[2], x.at[1], x.at[3]}} : x;
}

template <bool kRight, bool kTransposed>
DEVICE Split load_operand(const StoredSplit& from) {
    return {load_operand<kRight, kTransposed>(from.high), load_operand<kRight, kTransposed>(from.low)};
}

template <class S>
DEVICE auto left(const S& from) { return load_operand<false, false>(from); }
template <class S>
DEVICE auto right(const S& from) { return load_operand<true, false>(from); }
template <class S>
DEVICE auto left_transposed(const S& from) { return load_operand<false, true>(from); }
template <class S>
DEVICE auto right_transposed(const S& from) { return load_operand<true, true>(from); }

// These move a tile of a row-major fp32 matrix whose rows are `stride` apart.
DEVICE Tile load_floats(const float* corner, int stride) {
    Tile x;
    UNROLL for (int e = 0; e < 8; e += 2) {
        const auto pair = *reinterpret_cast<const Vector<float, 2>*>(corner + row_of(e) * stride + column_of(e));
        x.at[e] = pair.at[0], x.at[e + 1] = pair.at[1];
    }
    return x;
}

DEVICE void store_floats(float* corner, int stride, const Tile& x) {
    UNROLL for (int e = 0; e < 8; e += 2)
        *reinterpret_cast<Vector<float, 2>*>(corner + row_of(e) * stride + column_of(e)) = {{x.at[e], x.at[e + 1]}};
}

DEVICE Tile load_floats_transposed(const float* corner, int stride) {
    return make_tile([&](int e) { return corner[column_of(e) * stride + row_of(e)]; });
}

DEVICE void store_floats_transposed(float* corner, int stride, const Tile& x) {
    UNROLL for (int e = 0; e < 8; ++e) corner[column_of(e) * stride + row_of(e)] = x.at[e];
}
