// For many tokens: orders the pairs by expert, and cuts each expert's into runs for grouped.cu.
// Each block counts and places the pairs of one expert, so none waits for another.
#include <turbomind/routing.cuh>

namespace turbomind {

struct Dispatch {
  struct Args {
    Routing routing;
    int* order;  // [pair]
    Run* runs;   // [slot]
    SLOT int slots;
    SLOT int run_rows;
  };

  static DEVICE void run(const Args& args) {
    const Routing& routing = args.routing;
    const int expert = blockIdx.x, lane = Lane().index, warps = blockDim.x / kWarp;
    int before = 0, mine = 0, lowest = routing.pairs(), highest = -1;
    _Pragma("unroll 8") for (int pair = threadIdx.x; pair < routing.pairs(); pair += blockDim.x) {
      const int chosen = routing.expert(pair);
      before += u32(chosen) < u32(expert);
      if (chosen == expert) {
        ++mine;
        lowest = lesser(lowest, pair);
        highest = pair;
      }
    }

    auto* totals = shared_memory<Vector<int, 2>>();
    const int in_warp = running_sum(mine), warp_before = add_lanes(before);
    if (lane == kWarp - 1) totals[warp_index()] = {warp_before, in_warp};
    sync_block();
    const Vector<int, 2> total = lane < warps ? totals[lane] : Vector<int, 2>{};
    const int first = add_lanes(total[0]), count = add_lanes(total[1]);

    int place = first + add_lanes(lane < warp_index() ? total[1] : 0) + in_warp - mine;
    _Pragma("unroll 4") for (int pair = lowest; pair <= highest; pair += blockDim.x) {
      if (routing.expert(pair) == expert) args.order[place++] = pair;
    }

    // One spare slot an expert makes room for its last, short run.
    const int begin = first / args.run_rows + expert;
    const int end =
        expert == gridDim.x - 1 ? args.slots : (first + count) / args.run_rows + expert + 1;
    for (int slot = begin + threadIdx.x; slot < end; slot += blockDim.x) {
      const int done = (slot - begin) * args.run_rows;
      args.runs[slot] = {expert, first + done, lesser(count - done, args.run_rows)};
    }
  }
};

}  // namespace turbomind
