// The paged KV cache and the number formats that it may hold.
//
//   Format::Octet            eight cached values
//   Format::encode(values)   makes one, rounding to nearest
//   Format::decode(octet)    gives them back as fp16, kShrunk times too small
#pragma once

#include <volta/math.cuh>

namespace attention {

using namespace volta;

struct Fp16 {
  using Octet = Half8;
  static constexpr float kShrunk = 1;

  static DEVICE Octet encode(const Floats<8>& values) { return to_half8(values); }
  static DEVICE Half8 decode(const Octet& octet) { return octet; }
};

// Volta converts no 8-bit floats, so this moves their bits into place in an fp16. For e4m3 that
// leaves the exponent's bias eight too high, which the scales make up for.
template <int kMantissa>
struct Fp8 {
  using Octet = Half4;
  static constexpr float kShrunk = kMantissa == 3 ? 256 : 1;

  static DEVICE u32 encode(float value) {
    constexpr float kLargest = kMantissa == 3 ? 448 : 57344;
    constexpr float kToBias = kMantissa == 3 ? 0x1p-120f : 0x1p-112f;
    constexpr int kDropped = 23 - kMantissa;
    if (value != value) return 0x7f;
    const u32 bits = bit_cast<u32>(fminf(fabsf(value), kLargest) * kToBias);
    const u32 rounded = (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
    return rounded | (bit_cast<u32>(value) >> 24 & 0x80);
  }

  static DEVICE Octet encode(const Floats<8>& values) {
    Octet octet = {};
    UNROLL for (int i = 0; i < 8; ++i) octet[i / 4].bits |= encode(values[i]) << 8 * (i % 4);
    return octet;
  }

  static DEVICE Half8 decode(const Octet& octet) {
    Half8 values;
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 word = octet[i / 2].bits;
      if constexpr (kMantissa == 2) {
        values[i] = {pick_bytes(word, 0, i % 2 ? 0x3424 : 0x1404)};
      } else {
        values[i] = {pick_bytes(word, 0, i % 2 ? 0xb3a2 : 0x9180) << 7 & 0xbf80bf80};
      }
    }
    return values;
  }
};

using E4m3 = Fp8<3>;
using E5m2 = Fp8<2>;

template <class Format>
struct Cache {
  using Octet = typename Format::Octet;

  Octet* keys;
  Octet* values;
  i64 page_stride;  // Strides are in octets.
  SLOT int slot_stride;
  SLOT int head_stride;
  SLOT u32 page_slots;  // A multiple of 16.
  i64 page_inverse;     // 2^36 / page_slots, rounded up, which spares the main loops a division.
  const float* key_scales;
  const float* value_scales;
  SLOT int scale_stride;  // From one head's to the next.

  DEVICE u32 page_of(u32 key) const { return key / 16 * page_inverse >> 32; }
  DEVICE u32 slot_of(u32 key) const { return key - page_of(key) * page_slots; }

  DEVICE i64 offset(int page, u32 slot, int head) const {
    return page * page_stride + (slot * slot_stride + head * head_stride);
  }
  DEVICE float key_scale(int head) const { return key_scales[head * scale_stride]; }
  DEVICE float value_scale(int head) const { return value_scales[head * scale_stride]; }
};

// A [token][head][octet] tensor.
struct Heads {
  Half8* octets;
  i64 token_stride;
  SLOT int head_stride;

  DEVICE Half8* at(int token, int head) const {
    return octets + token * token_stride + head * head_stride;
  }
};

}  // namespace attention
