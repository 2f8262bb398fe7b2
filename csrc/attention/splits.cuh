// How decode cuts contexts up, and how the parts come together again.
//
// The launch has a fixed number of slots, which it deals out to the requests in proportion to
// lengths that it reads on the device. A request that would get fewer than two stays whole.
#pragma once

#include <attention/problem.cuh>

namespace attention {

// Four columns of one row's result over some keys, not yet divided by the mass.
struct Partial {
  Floats<4> sums = {};
  float top = kNoScore;
  float mass = 0;

  DEVICE void add(Floats<4> other_sums, Floats<2> top_and_mass) {
    const float before = top;
    top = fmaxf(top, top_and_mass[0]);
    const float mine = exp2_fast(before - top), theirs = exp2_fast(top_and_mass[0] - top);
    sums *= mine;
    other_sums *= theirs;
    sums += other_sums;
    mass = mass * mine + top_and_mass[1] * theirs;
  }

  DEVICE void store(Half8* row, int quad) const {
    Floats<4> result = sums;
    result *= reciprocal_fast(mass);
    reinterpret_cast<Vector<Half, 4>*>(row)[quad] = to_halves(result);
  }
};

struct Share {
  int request;  // Negative for a block with nothing to do.
  int index;
  int count;
};

struct Splits {
  Floats<4>* sums;     // [slot][KV head][row][quad]
  Floats<2>* softmax;  // [slot][KV head][row]: top and mass
  int* firsts;         // [request]: its first slot
  int* counts;         // [request]: how many it has
  SLOT int slots;
  SLOT int rows;

  // Shorter shares would cost more in the merge than they save.
  static constexpr int kLeastKeys = 32;

  DEVICE int line(const Queries& queries, int slot, int kv_head, int row) const {
    return (slot * queries.kv_heads + kv_head) * rows + row;
  }

  static DEVICE int keys_of(const Queries& queries, int index) {
    if (index >= queries.requests.count) return 0;
    const Request request = queries.requests[index];
    return request.decodes() ? request.length - queries.first_key(queries.position(request, 0)) : 0;
  }

  // The work of block `item`: one slot, or past the slots one whole request.
  DEVICE Share share(const Queries& queries, int item) const {
    const int lane = Lane().index, requests = queries.requests.count;
    int total = 0;
    for (int first = 0; first < requests; first += kWarp) total += keys_of(queries, first + lane);
    const int even = greater(ceil_div(add_lanes(total), slots), kLeastKeys);
    const auto count_of = [&](int request) {
      const int count = keys_of(queries, request) / even;
      return count < 2 ? 0 : count;
    };
    const bool leads = blockIdx.x == 0 && threadIdx.x == 0;

    if (item >= slots) {
      const int request = item - slots, count = count_of(request);
      if (leads) counts[request] = count;
      return {count == 0 && keys_of(queries, request) > 0 ? request : -1, 0, 1};
    }
    for (int first = 0, dealt = 0; first < requests; first += kWarp) {
      const int count = count_of(first + lane), end = dealt + running_sum(count);
      const int owner = count_bits(lanes_with(end <= item));
      if (owner < kWarp) {
        const int begin = shuffle(end - count, owner);
        if (leads && item == begin) firsts[first + owner] = begin;
        return {first + owner, item - begin, shuffle(count, owner)};
      }
      dealt = shuffle(end, kWarp - 1);
    }
    return {-1, 0, 0};
  }
};

}  // namespace attention
