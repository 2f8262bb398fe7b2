// For many tokens: either projection of the experts, on the batch loop. Rows are never copied: gate
// and up read theirs through the order of dispatch.cu, and down writes its through it.
#include <turbomind/batch_loop.cuh>
#include <turbomind/routing.cuh>

namespace turbomind {

template <class Format, int kRows, int kColumns, int kDepth>
struct Grouped {
  struct Args {
    Activations x;
    Weights weights;
    Output y;  // Gated for gate and up.
    const int* order;
    const Run* runs;
    SLOT int top;
  };

  // An expert's last run is short, and takes the lowest tile that holds it.
  template <int kHeight>
  static DEVICE void multiply(const Args& args, const Run& run, int first_column) {
    if constexpr (kHeight > 16) {
      if (run.rows <= kHeight - 16) return multiply<kHeight - 16>(args, run, first_column);
    }
    const Tile tile =
        {run.expert, first_column, run.rows, 0, ceil_div(args.weights.chunks, kDepth)};
    // Where the rows go lies behind what the loop uses.
    constexpr int kLoopBytes = BatchLoop<Format, kRows, kColumns, kDepth>::kSharedBytes;
    int* places = shared_memory<int>() + kLoopBytes / sizeof(int);
    if (threadIdx.x < run.rows) {
      const int sorted = run.first + threadIdx.x;
      places[threadIdx.x] = args.y.gated ? sorted : args.order[sorted];
    }
    Output y = args.y;
    y.bias = nullptr;  // Said here, the compiler drops the code for it.
    BatchLoop<Format, kHeight, kColumns, kDepth>::run(
        args.x, args.weights, tile,
        [&](int row) { return y.gated ? args.order[run.first + row] / args.top : run.first + row; },
        [&](int row, int column, Floats<8> sums) {
          y.store(places[row], first_column + column, sums);
        });
  }

  static DEVICE void run(const Args& args) {
    const int tiles = ceil_div(args.weights.columns, kColumns);
    const Run run = args.runs[blockIdx.x / tiles];
    if (run.rows > 0) multiply<kRows>(args, run, blockIdx.x % tiles * kColumns);
  }
};

}  // namespace turbomind
