// A dense layer and a narrow fp16 one with the same input, in one launch of the decode loop.
//
// Alone, the narrow layer would keep a few SMs busy and the rest waiting. Here its blocks follow the
// wide layer's in the grid, and take the places that those leave free.
#include <turbomind/dense.cuh>

namespace turbomind {

template <class Format, int kRows, int kColumns, int kDepth>
struct Pair {
  struct Args {
    Dense wide;
    Dense narrow;
  };

  static DEVICE void run(const Args& args) {
    const u32 wide_blocks = ceil_div(args.wide.weights.columns, kColumns);
    if (blockIdx.x < wide_blocks) {
      DecodeLoop<Format, kRows, kColumns, kDepth>::run(args.wide);
    } else {
      DecodeLoop<Fp16, kRows, 8, 1>::run(args.narrow, blockIdx.x - wide_blocks);
    }
  }
};

}  // namespace turbomind
