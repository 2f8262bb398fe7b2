// A dense layer on the batch loop.
#include <turbomind/loop_b.cuh>
#include <turbomind/shares.cuh>

namespace turbomind {

template <class Format, int kRows, int kColumns, int kDepth>
struct Batchb {
  struct Args {
    Activations x;
    Weights weights;
    Output y;
    Shares shares;
  };

  static DEVICE void run(const Args& args) {
    const int stages = args.shares.stages, first_row = blockIdx.y * kRows;
    const int begin = args.shares.begin(blockIdx.x), end = args.shares.end(blockIdx.x);
    NO_UNROLL for (int index = begin / stages; index * stages < end; ++index) {
      const Tile tile = {0, index * kColumns, args.x.rows - first_row,
                         greater(begin - index * stages, 0), lesser(end - index * stages, stages)};
      BatchLoop<Format, kRows, kColumns, kDepth>::run(
          args.x, args.weights, tile, [&](int row) { return first_row + row; },
          [&](int row, int column, Floats<8> sums) {
            if (tile.end - tile.begin == stages) {
              args.y.store(first_row + row, tile.first_column + column, sums);
            } else {
              *args.shares.template partial<8>(blockIdx.x, index, first_row + row, column) = sums;
            }
          });
    }
  }
};

}  // namespace turbomind
