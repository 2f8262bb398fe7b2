// The first of two launches for up to 16 tokens, with no sort: gate and up of each expert in use,
// read once however many tokens chose it, then SiLU, their product and the router's weight.
#include <turbomind/decode_loop.cuh>
#include <turbomind/routing.cuh>

namespace turbomind {

template <class Format, int kRows, int kColumns, int kDepth>
struct FewGateUp {
  struct Args {
    Routing routing;
    Activations x;
    Weights weights;
    Output hidden;  // [visit][token][column]
    Visit* visits;
    int* visit_count;
  };

  struct Problem {
    const Args& args;
    const Weights& weights;
    Visit visit;
    const float* factors;  // [token]

    static constexpr bool kRowsVary = false;
    DEVICE int chunks() const { return weights.chunks; }
    DEVICE Location locate(int chunk) const { return {visit.expert, chunk, args.x, visit.tokens}; }
    DEVICE void store(int row, int column, Floats<2> sums) const {
      if (!(visit.tokens >> row & 1)) return;
      args.hidden.store(blockIdx.y * args.x.rows + row, column, sums, factors[row]);
    }
  };

  // It lies behind what the loop uses.
  struct Shared {
    Words chosen[kMostExperts / 16];  // A byte an expert.
    int experts[16 * 16];             // [pair]
    float weights[16 * 16];
    float factors[16];
  };

  // The blockIdx.y-th of the experts in use, or -1.
  static DEVICE int find_expert(const Args& args, const Shared& shared) {
    const Words chosen = shared.chosen[Lane().index];
    const int mine = count_bits(chosen[0] | chosen[1] << 1 | chosen[2] << 2 | chosen[3] << 3);
    const int so_far = running_sum(mine), owner = count_bits(lanes_with(so_far <= int(blockIdx.y)));
    if (blockIdx.x + blockIdx.y == 0 && threadIdx.x == kWarp - 1) *args.visit_count = so_far;
    if (owner == kWarp) return -1;
    const int lane = Lane().index, rank = blockIdx.y - shuffle(so_far - mine, owner);
    const u32 bits = lanes_with(reinterpret_cast<const u8*>(shared.chosen + owner)[lane % 16]) & 0xffff;
    return 16 * owner + count_bits(lanes_with(count_bits(bits << (kWarp - 1 - lane)) <= rank));
  }

  static DEVICE void run(const Args& args) {
    const Routing& routing = args.routing;
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory<float[kRows][kColumns]>() + blockDim.x / kWarp);
    if (threadIdx.x < kMostExperts / 16) shared.chosen[threadIdx.x] = {};
    sync_block();
    for (int pair = threadIdx.x; pair < routing.pairs(); pair += blockDim.x) {
      shared.weights[pair] = routing.weights[pair];
      const int expert = shared.experts[pair] = routing.expert(pair);
      if (expert >= 0) reinterpret_cast<u8*>(shared.chosen)[expert] = 1;
    }
    sync_block();
    const int expert = find_expert(args, shared), token = Lane().index;
    if (expert < 0) return;

    bool chose = false;
    float factor = 0;
    UNROLL for (int choice = 0; choice < 16; ++choice) {
      const int pair = token * routing.top + choice;
      if (token < routing.tokens && choice < routing.top && shared.experts[pair] == expert) {
        chose = true;
        factor += shared.weights[pair];
      }
    }
    const Visit visit = {expert, lanes_with(chose)};
    if (threadIdx.x < 16) shared.factors[token] = factor;
    if (blockIdx.x == 0 && threadIdx.x == 0) args.visits[blockIdx.y] = visit;
    DecodeLoop<Format, kRows, kColumns, kDepth>::run(Problem{args, args.weights, visit, shared.factors});
  }
};

}  // namespace turbomind
