// A dense layer on the decode loop.
#include <turbomind/decode_loop.cuh>

namespace turbomind {

template <class Format, int kRows, int kColumns, int kDepth>
struct Decode {
  struct Args {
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

  static DEVICE void run(const Args& args) {
    DecodeLoop<Format, kRows, kColumns, kDepth>::run(args);
  }
};

}  // namespace turbomind
