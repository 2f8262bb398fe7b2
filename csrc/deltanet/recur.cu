// The convolution and the recurrence for requests with a few new tokens. See docs/deltanet.md.
//
// A warp keeps eight rows of one state in registers, and works q and k out for itself, so there is
// no shared memory and no barrier. Many warps read the convolution's history, so finish.cu moves it.
#include <deltanet/layer.cuh>

namespace deltanet {

struct Recur {
  struct Args {
    Layer layer;
    float* results;  // [token][value head][v]
  };

  static constexpr int kRows = 8;

  // Sums the products of each row with a vector over the warp. Lane l gets that of row l / 4.
  static DEVICE float project(const Floats<4> (&state)[kRows], const Floats<4>& vector) {
    Floats<kRows> parts;
    UNROLL for (int row = 0; row < kRows; ++row) parts[row] = dot(state[row], vector);
    return add_lanes<3>(fold(fold(fold(parts, 16), 8), 4)[0]);
  }

  static DEVICE void run(const Args& args) {
    const Layer& layer = args.layer;
    const States& states = layer.states;
    const Request request = layer.requests[blockIdx.z];
    const int resumed = states.resumed(request);
    const bool drafting = states.drafting[request.index];
    if (layer.is_padding(request) || !request.decodes()) return;
    const int lane = Lane().index, head = blockIdx.y;
    const int first_row = (blockIdx.x * blockDim.x / kWarp + warp_index()) * kRows;
    const int my_row = first_row + lane / 4;
    const auto rows_of = [&](int token) {
      return reinterpret_cast<Floats<4>*>(states.matrix(request, token, head) + first_row * kHead);
    };

    Floats<4> state[kRows] = {};
    if (States::has_past(request)) {
      const Floats<4>* from = rows_of(resumed);
      UNROLL for (int row = 0; row < kRows; ++row) state[row] = from[row * kWarp + lane];
    }
    Convolution<4> queries(layer, request, layer.q_channel(head) + 4 * lane, 0);
    Convolution<4> keys(layer, request, layer.k_channel(head) + 4 * lane, 0);
    Convolution<1> values(layer, request, layer.v_channel(head) + my_row, 0);

    NO_UNROLL for (int token = 0; token < request.tokens; ++token) {
      const Floats<4> raw_q = queries.next(token), raw_k = keys.next(token);
      const float v = values.next(token)[0];
      const Gates gates = layer.gates(request.start + token, head);
      const Floats<4> q = normalise(raw_q), k = normalise(raw_k);
      const float decay = exp2_fast(gates.log2_decay);
      const float update = gates.beta * (v - decay * project(state, k));
      UNROLL for (int row = 0; row < kRows; ++row) {
        const float rows_update = shuffle(update, 4 * row);
        UNROLL for (int i = 0; i < 4; ++i) state[row][i] = decay * state[row][i] + rows_update * k[i];
      }
      if (drafting || token == request.tokens - 1) {
        Floats<4>* to = rows_of(drafting ? token : 0);
        UNROLL for (int row = 0; row < kRows; ++row) to[row * kWarp + lane] = state[row];
      }
      const float result = project(state, q);
      const i64 line = i64(request.start + token) * layer.value_heads() + head;
      if (lane % 4 == 0) args.results[line * kHead + my_row] = result;
    }
  }
};

}  // namespace deltanet
