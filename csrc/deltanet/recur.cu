// The convolution and the recurrence for requests with a few new tokens. See docs/deltanet.md.
//
// A warp keeps eight rows of one state in registers. While those are on their way, the four warps
// of a block work out q, k, v and the gates. Several blocks read the convolution's history, so it
// is finish.cu that moves it on.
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

  struct Shared {
    Floats<4> mixed[3][kDecodeTokens][kWarp];  // q, k and v
    Gates gates[kDecodeTokens];
  };

  static DEVICE void share_inputs(const Layer& layer, const Request& request, Shared& shared) {
    const int lane = Lane().index, head = blockIdx.y, part = warp_index();
    if (part == 3) {
      if (lane < request.tokens) shared.gates[lane] = layer.gates(request.start + lane, head);
      return;
    }
    const int first = part == 0   ? layer.q_channel(head)
                      : part == 1 ? layer.k_channel(head)
                                  : layer.v_channel(head);
    Convolution convolution(layer, request, first + 4 * lane, 0);
    Half4 input = convolution.inputs[0];
    NO_UNROLL for (int token = 1; token <= request.tokens; ++token) {
      shared.mixed[part][token - 1][lane] = convolution.next(input);
      if (token < request.tokens) input = convolution.inputs[token];
    }
  }

  static DEVICE void run(const Args& args) {
    const Layer& layer = args.layer;
    const States& states = layer.states;
    const int lane = Lane().index, head = blockIdx.y;
    const Request request = layer.requests[blockIdx.z];
    const int lanes_page = states.page(request, lesser(lane, states.request_pages - 1));
    const bool drafting = states.drafting[request.index], padding = layer.is_padding(request);
    const int resumed_page = shuffle(lanes_page, states.resumed(request));
    if (padding || !request.decodes()) return;
    const int first_row = (blockIdx.x * blockDim.x / kWarp + warp_index()) * kRows;
    const int my_row = first_row + lane / 4;
    const auto rows_in = [&](int page) {
      return reinterpret_cast<Floats<4>*>(states.matrix(page, head) + first_row * kHead) + lane;
    };

    Floats<4> state[kRows] = {};
    if (States::has_past(request)) {
      UNROLL for (int row = 0; row < kRows; ++row) state[row] = rows_in(resumed_page)[row * kWarp];
    }
    Shared& shared = *shared_memory<Shared>();
    share_inputs(layer, request, shared);
    sync_block();

    NO_UNROLL for (int token = 0; token < request.tokens; ++token) {
      const Floats<4> q = shared.mixed[0][token][lane], k = shared.mixed[1][token][lane];
      const float v = shared.mixed[2][token][my_row / 4][my_row % 4];
      const float decay = exp2_fast(shared.gates[token].log2_decay);
      // No sum over the warp waits for another: q and k get their length afterwards, and the new
      // state's product with q follows from the old one's.
      const float known = project(state, k), recalled = project(state, q);
      const float overlap = add_lanes(dot(q, k)), q_unit = to_unit(q), k_unit = to_unit(k);
      const float update = shared.gates[token].beta * (v - decay * known * k_unit) * k_unit;
      const float result = (decay * recalled + update * overlap) * q_unit;
      const i64 line = i64(request.start + token) * layer.value_heads() + head;
      if (lane % 4 == 0) args.results[line * kHead + my_row] = result;
      UNROLL for (int row = 0; row < kRows; ++row) {
        const float rows_update = shuffle(update, 4 * row);
        UNROLL for (int i = 0; i < 4; ++i) {
          state[row][i] = decay * state[row][i] + rows_update * k[i];
        }
      }
      if (drafting || token == request.tokens - 1) {
        Floats<4>* to = rows_in(shuffle(lanes_page, drafting ? token : 0));
        UNROLL for (int row = 0; row < kRows; ++row) to[row * kWarp] = state[row];
      }
    }
  }
};

}  // namespace deltanet
