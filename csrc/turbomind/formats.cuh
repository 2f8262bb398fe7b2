// Weight formats. Each tells the main loops how to find, fetch and unpack a chunk: the 32
// consecutive k values of one column, which always share a scale and a zero point.
//
//   Format(weights, expert, chunk, column)   points at a chunk; a dense layer is expert 0
//   .fetch_if(wanted, packed, n)             loads the same chunk of the column n further on
//   Format::unpack(packed, octet)            gives k values 8 * octet to 8 * octet + 7 as fp16
#pragma once

#include <volta/intrinsics.cuh>

namespace turbomind {

using namespace volta;

constexpr int kChunk = 32;
constexpr int kOctets = kChunk / 8;

struct Weights {
  const Words* words;  // Experts stand one after another, here and in the next two.
  const Half* scales;  // [group][column]
  const u8* zeros;     // [group][column]
  SLOT int stride;     // Of the first dimension of `words`, in 16 bytes.
  SLOT int columns;
  SLOT int chunks;
  SLOT int group_shift;  // A group is 2^group_shift chunks.
};

struct Group {
  Half scale;
  u32 zero;
};

// The scales and zero points of an integer format.
class Groups {
 public:
  DEVICE Groups(const Weights& weights, int chunk, int column) {
    const int at = (chunk >> weights.group_shift) * weights.columns + column;
    scale_ = weights.scales + at;
    zero_ = weights.zeros + at;
  }

  DEVICE void fetch_if(bool wanted, Group& group, int n) const {
    load_if(wanted, group.scale, scale_ + n);
    load_if(wanted, group.zero, zero_ + n);
  }

 private:
  const Half* scale_;
  const u8* zero_;
};

// 4-bit weights, [chunk][column][octet]. From its low nibble a word holds k values
// 0, 2, 4, 6, 1, 3, 5, 7, so one mask lifts out two neighbours, as the mma wants them.
class Int4 {
 public:
  struct Packed {
    Words words;
    Group group;
  };

  DEVICE Int4(const Weights& weights, int expert, int chunk, int column)
      : words_(weights.words + ((expert * weights.chunks + chunk) * weights.stride + column)),
        groups_(weights, expert * weights.chunks + chunk, column) {}

  DEVICE void fetch_if(bool wanted, Packed& packed, int n) const {
    stream_if(wanted, packed.words, words_ + n);
    groups_.fetch_if(wanted, packed.group, n);
  }

  // A nibble q in the mantissa of 1024 reads as 1024 + q, and four bits higher in that of 64 as
  // 64 + q. Subtracting the zero point in the same form is exact, so only the scaling rounds.
  static DEVICE Half8 unpack(const Packed& packed, int octet) {
    const Half2 low_zero = both({u16(0x6400 + packed.group.zero)});
    const Half2 high_zero = both({u16(0x5400 + 16 * packed.group.zero)});
    const Half2 scale = both(packed.group.scale);
    Half8 values;
    UNROLL for (int i = 0; i < 2; ++i) {
      const u32 word = packed.words[octet] >> 8 * i;
      values[2 * i] = (Half2{mask_and_set(word, 0x000f000f, 0x64006400)} - low_zero) * scale;
      values[2 * i + 1] = (Half2{mask_and_set(word, 0x00f000f0, 0x54005400)} - high_zero) * scale;
    }
    return values;
  }

 private:
  const Words* words_;
  Groups groups_;
};

// 8-bit weights, [chunk][first or last 16 k values][column][k].
class Int8 {
 public:
  struct Packed {
    Words words[2];
    Group group;
  };

  DEVICE Int8(const Weights& weights, int expert, int chunk, int column)
      : words_(weights.words + ((expert * weights.chunks + chunk) * weights.stride + column)),
        columns_(weights.columns),
        groups_(weights, expert * weights.chunks + chunk, column) {}

  DEVICE void fetch_if(bool wanted, Packed& packed, int n) const {
    stream_if(wanted, packed.words[0], words_ + n);
    stream_if(wanted, packed.words[1], words_ + columns_ + n);
    groups_.fetch_if(wanted, packed.group, n);
  }

  // As for four bits: a byte q in the mantissa of 1024 reads as 1024 + q.
  static DEVICE Half8 unpack(const Packed& packed, int octet) {
    const Half2 zero = both({u16(0x6400 + packed.group.zero)});
    Half8 values;
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 word = packed.words[octet / 2][octet % 2 * 2 + i / 2];
      const Half2 biased = {pick_bytes(word, 0x64, i % 2 ? 0x4342 : 0x4140)};
      values[i] = (biased - zero) * both(packed.group.scale);
    }
    return values;
  }

 private:
  const Words* words_;
  int columns_;
  Groups groups_;
};

// An unquantised [column][k] tensor, read where it lies.
class Fp16 {
 public:
  struct Packed {
    Half8 octets[kOctets];
  };

  DEVICE Fp16(const Weights& weights, int expert, int chunk, int column)
      : stride_(weights.stride) {
    const int line = expert * weights.columns + column;
    octets_ = reinterpret_cast<const Half8*>(weights.words) + line * stride_ + chunk * kOctets;
  }

  // Each load uses half of a 32-byte sector and the next one the rest, so these go through L1.
  DEVICE void fetch_if(bool wanted, Packed& packed, int n) const {
    UNROLL for (int i = 0; i < kOctets; ++i) {
      load_if(wanted, packed.octets[i], octets_ + n * stride_ + i);
    }
  }

  static DEVICE Half8 unpack(const Packed& packed, int octet) { return packed.octets[octet]; }

 private:
  const Half8* octets_;
  i64 stride_;
};

}  // namespace turbomind
