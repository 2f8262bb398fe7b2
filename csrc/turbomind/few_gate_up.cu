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

  // Up to kRows of the tokens that chose the expert.
  struct Problem {
    const Args& args;
    const Weights& weights;
    int expert;
    int rows;
    int my_token;  // That of the row which this lane loads.
    const float* factors;

    static constexpr bool kRowsVary = false;
    DEVICE int chunks() const { return weights.chunks; }
    DEVICE Location locate(int chunk) const {
      return {expert, chunk, {args.x.row(my_token), 0}, (1u << rows) - 1};
    }
    DEVICE void store(int row, int column, Floats<2> sums) const {
      const int token = shuffle(my_token, row % 4 + row / 4 * 16);
      if (row < rows) {
        args.hidden.store(blockIdx.y * args.x.rows + token, column, sums, factors[token]);
      }
    }
  };

  // It lies behind what the loop uses.
  struct Shared {
    Words chosen[kMostExperts / 16];  // A byte an expert.
    float factors[kWarp];             // [token]
  };

  // A token's factor until it turns out to have chosen the expert.
  static constexpr float kNotChosen = -1e30f;

  // The place of the bit that has `rank` set bits below it.
  static DEVICE int find_bit(u32 bits, int rank) {
    int place = 0;
    UNROLL for (int step = 8; step > 0; step /= 2) {
      if (count_bits(bits << (kWarp - place - step)) <= rank) place += step;
    }
    return place;
  }

  // The blockIdx.y-th of the experts in use, or -1.
  static DEVICE int find_expert(const Args& args, const Shared& shared) {
    u32 bits = 0;
    const Words chosen = shared.chosen[Lane().index];
    // The product gathers the low bits of four bytes in its top four.
    UNROLL for (int i = 0; i < 4; ++i) bits |= chosen[i] * 0x10204080 >> 28 << 4 * i;
    const int mine = count_bits(bits), so_far = running_sum(mine);
    const int owner = count_bits(lanes_with(so_far <= int(blockIdx.y)));
    if (blockIdx.x + blockIdx.y == 0 && threadIdx.x == kWarp - 1) *args.visit_count = so_far;
    if (owner == kWarp) return -1;
    return 16 * owner + shuffle(find_bit(bits, blockIdx.y + mine - so_far), owner);
  }

  static DEVICE void run(const Args& args) {
    static_assert(kRows == 8);
    const Routing& routing = args.routing;
    const int warps = blockDim.x / kWarp;
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory<float[kRows][kColumns]>() + warps);
    if (threadIdx.x < kWarp) {
      shared.chosen[threadIdx.x] = {};
      shared.factors[threadIdx.x] = kNotChosen;
    }
    // Most launches have a thread for every pair.
    const int first_pair = lesser<int>(threadIdx.x, routing.pairs() - 1);
    const float first_weight = routing.weights[first_pair];
    const int first_expert = routing.expert(first_pair);
    const auto each_pair = [&](auto visit) {
      visit(first_pair, first_expert, first_weight);
      NO_UNROLL for (int pair = threadIdx.x + blockDim.x; pair < routing.pairs();
                     pair += blockDim.x) {
        visit(pair, routing.expert(pair), routing.weights[pair]);
      }
    };
    sync_block();
    each_pair([&](int, int expert, float) {
      if (expert >= 0) reinterpret_cast<u8*>(shared.chosen)[expert] = 1;
    });
    sync_block();
    const int expert = find_expert(args, shared);
    if (expert < 0) return;
    each_pair([&](int pair, int chosen, float weight) {
      if (chosen == expert) shared.factors[pair / routing.top] = weight;
    });
    sync_block();
    const u32 tokens = lanes_with(shared.factors[Lane().index] != kNotChosen);
    if (blockIdx.x == 0 && threadIdx.x == 0) args.visits[blockIdx.y] = {expert, tokens};

    NO_UNROLL for (int done = 0; done < count_bits(tokens); done += kRows) {
      if (done > 0) sync_block();
      const int rows = count_bits(tokens) - done, token = find_bit(tokens, done + Lane().line());
      DecodeLoop<Format, kRows, kColumns, kDepth>::run(
          Problem{args, args.weights, expert, rows, token, shared.factors});
    }
  }
};

}  // namespace turbomind
