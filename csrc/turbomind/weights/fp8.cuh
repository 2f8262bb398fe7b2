// FP8 e4m3 weights, stored as [chunk][2][column][4 words] like those of int8.cuh, with an fp16
// scale for each group.
//
// With its sign in bit 15 and its other bits in 13 to 7, a code reads as an fp16 of 2^-8 of its
// value, subnormals included. Each half of a word holds one code there and another around it:
//
//   bit    15  14  13 12 11 10  9  8  7   6  5  4  3  2  1  0
//   code    a   b   a  a  a  a  a  a  a   b  b  b  b  b  b  b
//
// The bits of b need two different shifts. One instruction XORs both copies and masks them, and
// vllm_sm70/weights/bit_layout.py has stored b so that the unwanted bits cancel.
#pragma once

#include <turbomind/weights/format.cuh>

namespace turbomind {

class Fp8 {
 public:
  static constexpr bool kHasFactors = true;

  struct Packed {
    Vector<Words, 2> words;
    u32 scale_bits;
  };

  DEVICE Fp8(const Weights& weights, int expert, int chunk, int column)
      : words_(weights.words + ((expert * weights.chunks + chunk) * weights.stride + column)),
        scales_(static_cast<const u16*>(weights.scales) +
                weights.group_index(expert, chunk, column)),
        columns_(weights.columns) {}

  DEVICE void fetch_if(bool wanted, Packed& packed, int n) const {
    stream_if(wanted, packed.words[0], words_ + n);
    stream_if(wanted, packed.words[1], words_ + columns_ + n);
    load_if(wanted, packed.scale_bits, scales_ + n);
  }

  static DEVICE Half8 unpack(const Packed& packed, int vec) {
    constexpr u32 kMask = 0xbf80bf80;
    const Half2 scale = broadcast({u16(packed.scale_bits)});
    Half8 values;
    UNROLL for (int i = 0; i < 2; ++i) {
      const u32 word = packed.words[vec / 2][vec % 2 * 2 + i];
      values[2 * i] = Half2{word & kMask} * scale;
      values[2 * i + 1] = Half2{(word << 7 ^ word << 1) & kMask} * scale;
    }
    return values;
  }

 private:
  const Words* words_;
  const u16* scales_;
  int columns_;
};

}  // namespace turbomind
