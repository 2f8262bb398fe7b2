// What all the kernels of a Gated DeltaNet layer see. For each value head, with a state S[v][k]:
//
//   S *= decay;   S += beta * (v - S k) k^T;   o = S q
//
// q, k and v have been through a causal convolution and SiLU, and q and k have length one.
#pragma once

#include <volta/lanes.cuh>
#include <volta/math.cuh>
#include <volta/requests.cuh>

namespace deltanet {

using namespace volta;

constexpr int kHead = 128;
constexpr int kTaps = 4;
constexpr int kHistory = kTaps - 1;

// One of q, k, v, z, b and a, wherever the model's projection puts it. What belongs to the value
// heads of one key head lies together.
struct Part {
  const Half* values;
  i64 token_stride;
  SLOT int key_head_stride;

  DEVICE const Half* at(int token, int key_head) const {
    return values + token * token_stride + key_head * key_head_stride;
  }
};

// Where each request keeps its state. One that carries draft tokens stores a state after every
// token, each in its own page, and starts from that of the last token that was accepted.
struct States {
  Half* history;  // [page][kHistory + draft tokens][channel]: inputs of the convolution.
  i64 history_page_stride;
  SLOT int history_stride;
  float* matrices;  // [page][value head][v][k]
  i64 matrix_page_stride;
  const int* pages;  // [request][1 + draft tokens]
  SLOT int pages_stride;
  SLOT int padding_page;
  const int* accepted;  // [request]: the tokens of its last step that stood, at least one.
  const int* drafting;  // [request]

  DEVICE int page(const Request& request, int token) const {
    return pages[request.index * pages_stride + token];
  }

  // The token of the last step whose state counts.
  DEVICE int resumed(const Request& request) const { return accepted[request.index] - 1; }

  // A request that starts here finds another's state in its pages.
  static DEVICE bool has_past(const Request& request) { return request.length > request.tokens; }

  DEVICE Half* history_row(const Request& request, int row) const {
    return history + page(request, 0) * history_page_stride + row * history_stride;
  }

  DEVICE float* matrix(const Request& request, int token, int head) const {
    return matrices + page(request, token) * matrix_page_stride + head * kHead * kHead;
  }
};

struct Gates {
  float log2_decay;
  float beta;
};

struct Layer {
  Requests requests;
  States states;
  Part q, k, v, z, b, a;
  const Vector<Half, kTaps>* taps;  // [channel]: q's, then k's, then v's.
  const float* a_log;
  const Half* dt_bias;
  SLOT int key_heads;
  SLOT int group;  // Value heads for each key head.

  DEVICE int value_heads() const { return key_heads * group; }
  DEVICE int channels() const { return (2 * key_heads + value_heads()) * kHead; }
  DEVICE int q_channel(int head) const { return head / group * kHead; }
  DEVICE int k_channel(int head) const { return key_heads * kHead + q_channel(head); }
  DEVICE int v_channel(int head) const { return (2 * key_heads + head) * kHead; }

  DEVICE bool is_padding(const Request& request) const {
    return request.tokens == 0 || states.page(request, 0) == states.padding_page;
  }

  // One channel of the convolution's input, as a Part of a single head.
  DEVICE Part channel(int index) const {
    const int head = index / kHead, within = index % kHead, value_head = head - 2 * key_heads;
    if (head < key_heads) return {q.at(0, head) + within, q.token_stride};
    if (value_head < 0) return {k.at(0, head - key_heads) + within, k.token_stride};
    return {v.at(0, value_head / group) + value_head % group * kHead + within, v.token_stride};
  }

  DEVICE Gates gates(int token, int head) const {
    const float step = to_float(a.at(token, head / group)[head % group]) + to_float(dt_bias[head]);
    const float softplus = step > 20 ? step : log1pf(exp2_fast(kLog2E * step));
    return {-kLog2E * exp2_fast(kLog2E * a_log[head]) * softplus,
            sigmoid(to_float(b.at(token, head / group)[head % group]))};
  }
};

// The inputs of kCount neighbouring channels of a request.
template <int kCount>
struct Inputs {
  using Halves = Vector<Half, kCount>;
  Part fresh;
  const Half* stored;  // Null for a request with no past.
  int stored_stride;

  DEVICE Inputs(const Layer& layer, const Request& request, int channel)
      : fresh(layer.channel(channel)), stored_stride(layer.states.history_stride) {
    const States& states = layer.states;
    fresh.values = fresh.at(request.start, 0);
    stored = states.history_row(request, states.resumed(request)) + channel;
    if (!States::has_past(request)) stored = nullptr;
  }

  // Tokens -kHistory to -1 come from the state.
  DEVICE Halves operator[](int token) const {
    if (token >= 0) return *reinterpret_cast<const Halves*>(fresh.at(token, 0));
    if (stored == nullptr) return {};
    return *reinterpret_cast<const Halves*>(stored + (token + kHistory) * stored_stride);
  }
};

// Slides the convolution along those channels.
template <int kCount>
class Convolution {
 public:
  DEVICE Convolution(const Layer& layer, const Request& request, int channel, int first_token)
      : inputs_(layer, request, channel) {
    UNROLL for (int i = 0; i < kCount; ++i) taps_[i] = layer.taps[channel + i];
    UNROLL for (int i = 1; i < kTaps; ++i) window_[i] = inputs_[first_token - kTaps + i];
  }

  DEVICE Floats<kCount> next(int token) {
    UNROLL for (int i = 0; i < kHistory; ++i) window_[i] = window_[i + 1];
    window_[kHistory] = inputs_[token];
    Floats<kCount> result;
    UNROLL for (int i = 0; i < kCount; ++i) {
      float sum = 0;
      UNROLL for (int tap = 0; tap < kTaps; ++tap) {
        sum += to_float(taps_[i][tap]) * to_float(window_[tap][i]);
      }
      result[i] = silu(sum);
    }
    return result;
  }

 private:
  Inputs<kCount> inputs_;
  Vector<Half, kTaps> taps_[kCount];
  Vector<Half, kCount> window_[kTaps];
};

// Gives the vector that a warp holds the length one.
DEVICE Floats<4> normalise(Floats<4> values) {
  values *= rsqrt_fast(add_lanes(dot(values, values)) + 1e-6f);
  return values;
}

}  // namespace deltanet
