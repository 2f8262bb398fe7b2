// Which experts the router chose. A pair is one token with one of its experts.
#pragma once

#include <volta/lanes.cuh>

namespace turbomind {

using namespace volta;

constexpr int kMostExperts = 512;

struct Routing {
  const int* choices;    // [token][top]
  const float* weights;  // [token][top]
  const int* local;      // With expert parallelism, each expert's place on this rank, or -1.
  SLOT int all_experts;
  SLOT int tokens;
  SLOT int top;

  DEVICE int pairs() const { return tokens * top; }

  // Negative where this rank has nothing to do. A router that is fed NaN may name no expert at all.
  DEVICE int expert(int pair) const {
    const int choice = choices[pair];
    if (u32(choice) >= u32(all_experts)) return -1;
    return local == nullptr ? choice : local[choice];
  }
};

// For a few tokens: one of the experts in use, which few_gate_up.cu lists in ascending order.
struct alignas(8) Visit {
  int expert;
  u32 tokens;  // A bit for each that chose it.
};

// For many tokens: some pairs of one expert, which stand together in the order of dispatch.cu.
struct alignas(16) Run {
  int expert;
  int first;
  int rows;  // Not positive in a slot that is not needed.
};

}  // namespace turbomind
