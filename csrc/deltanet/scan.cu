// The third launch of prefill: carries each state through its request's chunks, in order.
//
// The rows of a state never meet, so a block takes 32 of them and keeps them in fp32 registers.
#include <deltanet/chunks.cuh>

namespace deltanet {

struct Scan {
  struct Args {
    Layer layer;
    Chunks chunks;
    float* results;  // [token][value head][v]
  };

  static constexpr int kRows = 32;

  struct Shared {
    Half8 queries[kChunk][kHeadOctets + 1];
    Half8 keys[kChunk][kHeadOctets + 1];
    Half8 values[kChunk][kRows / 8 + 1];
    Half8 lines[kHead + kChunk][kChunkOctets + 1];
    Half8 state[kRows][kHeadOctets + 1];
    Half8 residuals[kRows][kChunkOctets + 1];  // R^T
    float decays[kChunk];
  };

  // The next chunk waits in registers while the tensor cores work on this one.
  struct Next {
    Carrier<kChunk, kHeadOctets> queries, keys;
    Carrier<kChunk, kRows / 8> values;
    Carrier<kHead + kChunk, kChunkOctets> lines;
    int decay = 0;

    DEVICE void fetch(const Args& args, int token, int tokens, const Solved& solved) {
      const Layer& layer = args.layer;
      const int head = blockIdx.y, stride = layer.channels() / 8;
      const int v_channel = layer.v_channel(head) + blockIdx.x * kRows;
      queries.fetch(args.chunks.octets(layer, token, layer.q_channel(head)), stride, tokens);
      keys.fetch(args.chunks.octets(layer, token, layer.k_channel(head)), stride, tokens);
      values.fetch(args.chunks.octets(layer, token, v_channel), stride, tokens);
      lines.fetch(solved.lines[0], kChunkOctets, tokens > 0 ? kHead + kChunk : 0);
      load_if(tokens > 0, decay, reinterpret_cast<const int*>(solved.decays) + Lane().index);
    }

    DEVICE void put(Shared& shared) const {
      queries.put(shared.queries);
      keys.put(shared.keys);
      values.put(shared.values);
      lines.put(shared.lines);
      if (threadIdx.x < kChunk) shared.decays[threadIdx.x] = bit_cast<float>(decay);
    }
  };

  // Each warp has 32 columns of the state as four squares. Visits two neighbours at a time.
  template <class Visit>
  static DEVICE void each_pair(Floats<8> (&state)[2][2], Visit visit) {
    UNROLL for (int at = 0; at < 32; at += 2) {
      const int down = at / 16, across = at / 8 % 2, i = at % 8;
      visit(state[down][across][i], state[down][across][i + 1], 16 * down + Square::row(i),
            32 * warp_index() + 16 * across + Square::column(i));
    }
  }

  template <int kPitch>
  static DEVICE void put_pair(Half8 (&row)[kPitch], int column, float first, float second) {
    reinterpret_cast<Half2*>(row)[column / 2] = to_half2(first, second);
  }

  static DEVICE void run(const Args& args) {
    const Layer& layer = args.layer;
    const States& states = layer.states;
    const Request request = layer.requests[blockIdx.z];
    if (!request.prefills() || layer.is_padding(request)) return;
    const int head = blockIdx.y, first_row = blockIdx.x * kRows;
    // This warp's square of the results and of the residuals.
    const int my_tokens = warp_index() / 2 * 16, my_rows = warp_index() % 2 * 16;
    Shared& shared = *shared_memory<Shared>();
    const int first_slot = layer.requests.first_slot(request.index, 1, kChunk);
    const Solved* solved = args.chunks.solved + first_slot * layer.value_heads() + head;

    Next next;
    next.fetch(args, request.start, request.tokens, *solved);
    Floats<8> state[2][2] = {};
    if (States::has_past(request)) {
      const int page = states.page(request, states.resumed(request));
      const float* from = states.matrix(page, head) + first_row * kHead;
      each_pair(state, [&](float& first, float& second, int row, int column) {
        first = from[row * kHead + column];
        second = from[row * kHead + column + 1];
      });
    }

    NO_UNROLL for (int first = 0; first < request.tokens; first += kChunk) {
      next.put(shared);
      each_pair(state, [&](float& first, float& second, int row, int column) {
        put_pair(shared.state[row], column, first, second);
      });
      solved += layer.value_heads();
      next.fetch(args, request.start + first + kChunk, request.tokens - first - kChunk, *solved);
      sync_block();

      Floats<8> known = {}, results = {};
      Square::multiply<kHeadOctets>(known, shared.state + my_rows, shared.keys + my_tokens);
      Square::multiply<kHeadOctets>(results, shared.queries + my_tokens, shared.state + my_rows);
      UNROLL for (int i = 0; i < 8; ++i) {
        const int row = my_rows + Square::row(i), token = my_tokens + Square::column(i);
        known[i] = to_float(element(shared.values[token], row)) - shared.decays[token] * known[i];
        results[i] *= shared.decays[my_tokens + Square::row(i)];
      }
      UNROLL for (int i = 0; i < 8; i += 2) {
        auto& row = shared.residuals[my_rows + Square::row(i)];
        put_pair(row, my_tokens + Square::column(i), known[i], known[i + 1]);
      }
      sync_block();

      UNROLL for (int i = 0; i < 4; ++i) {
        const int down = i / 2, across = i % 2;
        state[down][across] *= shared.decays[kChunk - 1];
        Square::multiply<kChunkOctets>(state[down][across], shared.residuals + 16 * down,
                                       shared.lines + 32 * warp_index() + 16 * across);
      }
      Square::multiply<kChunkOctets>(results, shared.lines + kHead + my_tokens,
                                     shared.residuals + my_rows);
      UNROLL for (int i = 0; i < 8; i += 2) {
        const int token = first + my_tokens + Square::row(i);
        const i64 line = i64(request.start + token) * layer.value_heads() + head;
        float* to = args.results + line * kHead + first_row + my_rows + Square::column(i);
        if (token < request.tokens) {
          *reinterpret_cast<Floats<2>*>(to) = {results[i], results[i + 1]};
        }
      }
      sync_block();
    }

    float* to = states.matrix(states.page(request, 0), head) + first_row * kHead;
    each_pair(state, [&](float& first, float& second, int row, int column) {
      *reinterpret_cast<Floats<2>*>(to + row * kHead + column) = {first, second};
    });
  }
};

}  // namespace deltanet
