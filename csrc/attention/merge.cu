// Puts the shares of each split request together, in a fixed order.
#include <attention/splits.cuh>

namespace attention {

struct Merge {
  struct Args {
    Queries queries;
    Splits splits;
    SLOT int head_quads;
  };

  // A block takes 16 quads of one row, and 16 teams of threads take turns at the shares.
  static constexpr int kQuads = 16;
  static constexpr int kTeams = 16;

  static DEVICE void run(const Args& args) {
    const Splits& splits = args.splits;
    const int count = splits.counts[blockIdx.z], first = splits.firsts[blockIdx.z];
    const Request request = args.queries.requests[blockIdx.z];
    const int kv_head = blockIdx.x % args.queries.kv_heads;
    const int row = blockIdx.x / args.queries.kv_heads;
    if (count == 0 || row >= args.queries.rows(request)) return;

    const int team = threadIdx.x / kQuads, quad = blockIdx.y * kQuads + threadIdx.x % kQuads;
    Partial partial;
    _Pragma("unroll 4") for (int share = team; share < count; share += kTeams) {
      const int line = splits.line(args.queries, first + share, kv_head, row);
      partial.add(splits.sums[line * args.head_quads + quad], splits.softmax[line]);
    }
    Partial* partials = shared_memory<Partial>();
    partials[threadIdx.x] = partial;
    sync_block();
    if (team > 0) return;
    UNROLL for (int other = 1; other < kTeams; ++other) {
      const Partial& theirs = partials[other * kQuads + threadIdx.x];
      partial.add(theirs.sums, {theirs.top, theirs.mass});
    }
    partial.store(args.queries.row(args.queries.out, request, kv_head, row), quad);
  }
};

}  // namespace attention
