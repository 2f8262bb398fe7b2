// The lane map of mma.m8n8k4, and the warp-wide steps that follow from it.
#pragma once

#include <volta/intrinsics.cuh>

namespace volta {

// A warp runs four independent products, on eight lanes each.
constexpr int kProducts = 4;

struct Lane {
  int index = threadIdx.x % kWarp;

  DEVICE int product() const { return (index >> 2) & 3; }

  // The row of A and the column of B whose four k values this lane holds.
  DEVICE int line() const { return (index & 3) + 4 * (index >> 4); }

  // For mma_by_rows: this lane holds columns 4 * half() to 4 * half() + 3 of row k() of B.
  DEVICE int k() const { return index & 3; }
  DEVICE int half() const { return index >> 4; }

  // Where this lane's i-th sum lies in its product. Sums 2j and 2j + 1 are neighbours in a row.
  DEVICE int sum_row(int i) const { return (index & 1) + (i & 2) + 4 * (index >> 4); }
  DEVICE int sum_column(int i) const { return (i & 4) + (index & 2) + (i & 1); }
};

DEVICE int warp_index() { return threadIdx.x / kWarp; }

// The first or the second four of eight k values.
DEVICE Half4 half_of(const Half8& values, int which) {
  return {values[2 * which], values[2 * which + 1]};
}

// Halves the values that a lane holds by adding those of lane `index ^ mask`. The lane with the
// mask's bit set keeps the upper half.
template <int kCount>
DEVICE Floats<kCount / 2> fold(const Floats<kCount>& values, int mask) {
  const bool upper = Lane().index & mask;
  Floats<kCount / 2> kept;
  UNROLL for (int i = 0; i < kCount / 2; ++i) {
    const float low = values[i], high = values[i + kCount / 2];
    kept[i] = (upper ? high : low) + shuffle_xor(upper ? low : high, mask);
  }
  return kept;
}

// The sum over the lanes that differ from this one only in the bits of kMask.
template <int kMask = kWarp - 1, class T>
DEVICE T add_lanes(T value) {
  UNROLL for (int bit = 1; bit < kWarp; bit *= 2) {
    if (kMask & bit) value += shuffle_xor(value, bit);
  }
  return value;
}

// The sum over this lane and those before it.
template <class T>
DEVICE T running_sum(T value) {
  const int lane = Lane().index;
  UNROLL for (int back = 1; back < kWarp; back *= 2) {
    const T earlier = shuffle(value, (lane - back) & (kWarp - 1));
    if (lane >= back) value += earlier;
  }
  return value;
}

// Adds the four products of a warp. A lane of product p keeps sums 2p and 2p + 1.
DEVICE Floats<2> add_products(const Floats<8>& sums) { return fold(fold(sums, 8), 4); }

}  // namespace volta
