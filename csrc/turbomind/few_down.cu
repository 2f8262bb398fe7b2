// The second launch for up to 16 tokens. The down projections of all experts in use stand end to
// end along K, so their sum for each token is a single product.
#include <turbomind/decode_loop.cuh>
#include <turbomind/routing.cuh>

namespace turbomind {

template <class Format, int kRows, int kColumns, int kDepth>
struct FewDown {
  struct Args {
    Activations hidden;  // [visit][token][k]
    Weights weights;
    Output y;
    const Visit* visits;
    const int* visit_count;
    SLOT int most_visits;
    SLOT int tokens;
  };

  struct Problem {
    const Args& args;
    const Weights& weights;
    const Visit* visits;
    int count;

    static constexpr bool kRowsVary = true;
    DEVICE int chunks() const { return count * weights.chunks; }
    DEVICE Location locate(u32 chunk) const {
      const int index = chunk / weights.chunks;
      const Visit visit = visits[index];
      const Activations rows = {args.hidden.row(index * args.tokens), args.hidden.stride};
      return {visit.expert, int(chunk) - index * weights.chunks, rows, visit.tokens};
    }
    DEVICE void store(int row, int column, Floats<2> sums) const {
      if (row < args.tokens) args.y.store(row, column, sums);
    }
  };

  static DEVICE void run(const Args& args) {
    // They lie behind what the loop uses.
    auto* visits =
        reinterpret_cast<Visit*>(shared_memory<float[kRows][kColumns]>() + blockDim.x / kWarp);
    const int count = *args.visit_count;
    for (int i = threadIdx.x; i < args.most_visits; i += blockDim.x) visits[i] = args.visits[i];
    sync_block();
    DecodeLoop<Format, kRows, kColumns, kDepth>::run(Problem{args, args.weights, visits, count});
  }
};

}  // namespace turbomind
