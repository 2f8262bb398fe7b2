// What prefill and decode both work on. The query heads of one KV head are stacked as the rows of
// one matrix, token by token, so that each key is read once for all of them.
#pragma once

#include <attention/cache.cuh>
#include <volta/lanes.cuh>
#include <volta/requests.cuh>

namespace attention {

// The running maximum starts finite, so that a row which has seen no key yet gives 0 and no NaN.
constexpr float kNoScore = -1e30f;
constexpr float kMasked = -3e38f;

struct Queries {
  Requests requests;
  Heads in;
  Heads out;
  SLOT int kv_heads;
  SLOT int group;   // Query heads for each KV head.
  SLOT int window;  // A token sees this many keys, its own included.

  DEVICE int rows(const Request& request) const { return request.tokens * group; }

  DEVICE Half8* row(const Heads& of, const Request& request, int kv_head, int row) const {
    return of.at(request.start + row / group, kv_head * group + row % group);
  }

  DEVICE int position(const Request& request, int row) const {
    return request.length - request.tokens + row / group;
  }

  DEVICE int first_key(int position) const { return greater(position + 1 - window, 0); }
  DEVICE bool sees(int position, int key) const { return u32(position - key) < u32(window); }
};

template <class Format>
struct Problem {
  Queries queries;
  Cache<Format> cache;
  const int* pages;  // [request][page]
  i64 pages_stride;
  SLOT float scale;

  // From a product of a query and a decoded key to a power of two.
  DEVICE float exponent_scale(int kv_head) const {
    return scale * kLog2E * Format::kShrunk * cache.key_scale(kv_head);
  }
  DEVICE float result_scale(int kv_head) const {
    return Format::kShrunk * cache.value_scale(kv_head);
  }

  DEVICE void find_page_if(bool wanted, int& page, const Request& request, u32 key) const {
    load_if(wanted, page, pages + request.index * pages_stride + cache.page_of(key));
  }
};

// One row's softmax so far. After add_products or a fold, the lanes that differ in bits 1 and 3
// share a row.
struct Softmax {
  float top = kNoScore;  // The largest exponent.
  float mass = 0;        // This lane's part of the sum of 2^(exponent - top).

  // Turns scores into weights. Returns the factor for what was summed before.
  template <int kCount>
  DEVICE float weigh(Floats<kCount>& scores, float scale) {
    float largest = scores[0];
    UNROLL for (int i = 1; i < kCount; ++i) largest = fmaxf(largest, scores[i]);
    largest = fmaxf(largest, shuffle_xor(largest, 2));
    largest = fmaxf(largest, shuffle_xor(largest, 8));
    const float before = top;
    top = fmaxf(top, largest * scale);
    const float shrink = exp2_fast(before - top);
    mass *= shrink;
    UNROLL for (int i = 0; i < kCount; ++i) {
      scores[i] = exp2_fast(scores[i] * scale - top);
      mass += scores[i];
    }
    return shrink;
  }

  DEVICE float row_mass() const { return add_lanes<2 + 8>(mass); }
};

}  // namespace attention
