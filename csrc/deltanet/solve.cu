// The second launch of prefill: the triangular solve of each chunk and head, in fp32.
//
// The whole solve happens here, and only its results are rounded to fp16. With repeated keys the
// updates of a chunk nearly cancel, and rounding them one by one would cost a digit.
#include <deltanet/chunks.cuh>

namespace deltanet {

struct Solve {
  using Args = ChunkArgs;

  struct Shared {
    Half8 queries[kChunk][kHeadOctets + 1];
    Half8 keys[kChunk][kHeadOctets + 1];
    Floats<4> overlaps[kChunk][kChunk / 4];  // [i][j]: k_i . k_j, decayed from j to i.
    float attention[kChunk][kChunk + 1];     // [i][j]: q_i . k_j, likewise.
    float log_decays[kChunk][kChunk + 1];    // [i][j]: from after token j to token i.
    float betas[kChunk];
  };

  // Each decay is summed from its own start. As a difference of two running sums, a slow one would
  // drown in a fast one before it.
  static DEVICE void find_decays(const Layer& layer, const Chunk& chunk, Shared& shared,
                                 Solved& to) {
    const int lane = Lane().index;
    Gates gates = {};
    if (lane < chunk.tokens) {
      gates = layer.gates(chunk.request.start + chunk.first + lane, blockIdx.y);
    }
    shared.betas[lane] = gates.beta;
    to.decays[lane] = exp2_fast(running_sum(gates.log2_decay));
    float sum = 0;
    UNROLL for (int i = 0; i < kChunk; ++i) {
      const float step = shuffle(gates.log2_decay, i);
      if (i > lane) sum += step;
      shared.log_decays[i][lane] = sum;
    }
  }

  static DEVICE void find_products(Shared& shared) {
    const int down = warp_index() / 2 * 16, across = warp_index() % 2 * 16;
    Floats<8> overlaps = {}, attention = {};
    Square::multiply<kHeadOctets>(overlaps, shared.keys + down, shared.keys + across);
    Square::multiply<kHeadOctets>(attention, shared.queries + down, shared.keys + across);
    UNROLL for (int at = 0; at < 8; ++at) {
      const int i = down + Square::row(at), j = across + Square::column(at);
      const float decay = j <= i ? exp2_fast(shared.log_decays[i][j]) : 0;
      shared.overlaps[i][j / 4][j % 4] = overlaps[at] * decay;
      shared.attention[i][j] = attention[at] * decay;
    }
  }

  // A block has a thread for each line of Solved: 128 that carry and multiply, and one more warp.
  static DEVICE void run(const Args& args) {
    const Layer& layer = args.layer;
    const Chunk chunk(layer, blockIdx.x);
    if (chunk.tokens <= 0) return;
    const int head = blockIdx.y, line = threadIdx.x, token = chunk.request.start + chunk.first;
    Shared& shared = *shared_memory<Shared>();
    Solved& solved = args.chunks.solved[blockIdx.x * layer.value_heads() + head];

    if (line < kHead) {
      Carrier<kChunk, kHeadOctets> queries, keys;
      const int stride = layer.channels() / 8;
      queries.fetch(args.chunks.octets(layer, token, layer.q_channel(head)), stride, chunk.tokens);
      keys.fetch(args.chunks.octets(layer, token, layer.k_channel(head)), stride, chunk.tokens);
      queries.put(shared.queries);
      keys.put(shared.keys);
    } else {
      find_decays(layer, chunk, shared, solved);
    }
    sync_block();
    if (line < kHead) find_products(shared);
    sync_block();

    float x[kChunk];
    UNROLL for (int j = 0; j < kChunk; ++j) {
      x[j] = line < kHead ? to_float(element(shared.keys[j], line)) *
                                exp2_fast(shared.log_decays[kChunk - 1][j])
                          : shared.attention[line - kHead][j];
    }
    UNROLL for (int i = kChunk - 1; i >= 0; --i) {
      x[i] *= shared.betas[i];
      UNROLL for (int quad = 0; 4 * quad < i; ++quad) {
        const Floats<4> overlaps = shared.overlaps[i][quad];
        UNROLL for (int j = 4 * quad; j < lesser(4 * quad + 4, i); ++j) {
          x[j] -= x[i] * overlaps[j % 4];
        }
      }
    }
    UNROLL for (int j = 0; j < kChunk; j += 8) {
      solved.lines[line][j / 8] = {to_half2(x[j], x[j + 1]), to_half2(x[j + 2], x[j + 3]),
                                   to_half2(x[j + 4], x[j + 5]), to_half2(x[j + 6], x[j + 7])};
    }
  }
};

}  // namespace deltanet
