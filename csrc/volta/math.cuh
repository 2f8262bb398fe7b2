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
DEVICE void operator*=(Floats<kCount>& values, float factor) {
  UNROLL for (int i = 0; i < kCount; ++i) values[i] *= factor;
}

template <int kCount>
DEVICE float dot(const Floats<kCount>& a, const Floats<kCount>& b) {
  float sum = 0;
  UNROLL for (int i = 0; i < kCount; ++i) sum += a[i] * b[i];
  return sum;
}

template <int kCount>
DEVICE Vector<Half, kCount> to_halves(const Floats<kCount>& values) {
  Vector<Half, kCount> halves;
  UNROLL for (int i = 0; i < kCount; ++i) halves[i] = to_half(values[i]);
  return halves;
}

DEVICE Half2 to_half2(float first, float second) {
  return pair(to_half(first), to_half(second));
}

DEVICE Half8 to_half8(const Floats<8>& values) {
  Half8 halves;
  UNROLL for (int i = 0; i < 4; ++i) halves[i] = to_half2(values[2 * i], values[2 * i + 1]);
  return halves;
}

template <int kPairs>
DEVICE Floats<2 * kPairs> to_floats(const Vector<Half2, kPairs>& pairs) {
  Floats<2 * kPairs> values;
  UNROLL for (int i = 0; i < 2 * kPairs; ++i) values[i] = to_float(pairs[i / 2], i % 2);
  return values;
}

}  // namespace volta
