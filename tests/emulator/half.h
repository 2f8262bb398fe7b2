// fp16 on the host.
#pragma once

namespace machine {

#ifdef __aarch64__
using Float16 = __fp16;
#else
using Float16 = _Float16;
#endif

inline float from_bits(unsigned short bits) { return __builtin_bit_cast(Float16, bits); }

// A sum or product of two fp16 values rounds the same through fp32 as it does directly.
inline unsigned short to_bits(float value) {
  return __builtin_bit_cast(unsigned short, Float16(value));
}

}  // namespace machine
