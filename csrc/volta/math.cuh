// Arithmetic that more than one kernel needs.
#pragma once

#include <volta/intrinsics.cuh>

namespace volta {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLargestHalf = 65504.f;

// Keeps a value within fp16. A NaN stays one, which fminf and fmaxf would hide.
DEVICE float saturate(float value) {
  return fabsf(value) > kLargestHalf ? copysignf(kLargestHalf, value) : value;
}

DEVICE float sigmoid(float value) { return reciprocal_fast(1.f + exp2_fast(-kLog2E * value)); }
DEVICE float silu(float value) { return value * sigmoid(value); }

template <int kCount>
DEVICE void operator+=(Floats<kCount>& sums, const Floats<kCount>& terms) {
  UNROLL for (int i = 0; i < kCount; ++i) sums[i] += terms[i];
}

template <int kCount>
DEVICE Vector<Half, kCount> to_halves(const Floats<kCount>& values) {
  Vector<Half, kCount> halves;
  UNROLL for (int i = 0; i < kCount; ++i) halves[i] = to_half(values[i]);
  return halves;
}

template <int kCount>
DEVICE Floats<kCount> to_floats(const Vector<Half, kCount>& halves) {
  Floats<kCount> values;
  UNROLL for (int i = 0; i < kCount; ++i) values[i] = to_float(halves[i]);
  return values;
}

}  // namespace volta
