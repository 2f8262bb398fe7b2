// The decode loop's problem for a layer without experts.
#pragma once

#include <turbomind/decode_loop.cuh>

namespace turbomind {

struct Dense {
  Activations x;
  Weights weights;
  Output y;

  static constexpr bool kRowsVary = false;
  DEVICE int chunks() const { return weights.chunks; }
  DEVICE Location locate(int chunk) const { return {0, chunk, x, (1u << x.rows) - 1}; }
  DEVICE void store(int row, int column, Floats<2> sums) const {
    if (row < x.rows) y.store(row, column, sums);
  }
};

}  // namespace turbomind
