// Finishes the tiles that several blocks of the batch GEMM shared, adding in block order.
#include <turbomind/operands.cuh>
#include <turbomind/shares.cuh>

namespace turbomind {

struct Reduce {
  struct Args {
    Shares shares;
    Output y;
  };

  static constexpr int kAtOnce = 5;

  // A shared tile belongs to the blocks whose x is that of the GEMM block that began it.
  static DEVICE void run(const Args& args) {
    const Shares& shares = args.shares;
    const int first = blockIdx.x, cut = shares.end(first), tile = cut / shares.stages;
    if (cut % shares.stages == 0 || shares.begin(first) > tile * shares.stages) return;

    const int at = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    const int row = at / shares.tile_columns, column = at % shares.tile_columns;
    if (row >= shares.rows) return;
    const int last = ((tile + 1) * shares.stages - 1) / shares.length;
    Floats<4> total = {};
    NO_UNROLL for (int from = first; from <= last; from += kAtOnce) {
      Floats<4> parts[kAtOnce];
      UNROLL for (int i = 0; i < kAtOnce; ++i) {
        parts[i] = *shares.partial<4>(lesser(from + i, last), tile, row, column);
      }
      UNROLL for (int i = 0; i < kAtOnce; ++i) total += from + i <= last ? parts[i] : Floats<4>{};
    }
    args.y.store(row, tile * shares.tile_columns + column, total);
  }
};

}  // namespace turbomind
