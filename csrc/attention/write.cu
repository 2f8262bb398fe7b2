// Puts the new tokens' keys and values into the cache.
#include <attention/cache.cuh>

namespace attention {

template <class Format>
struct Write {
  struct Args {
    Heads keys;
    Heads values;
    Cache<Format> cache;
    const i64* slots;  // Negative for a graph's padding.
    SLOT int heads;
    SLOT int head_octets;
  };

  static DEVICE typename Format::Octet encode(const Half8& octet, float scale) {
    Floats<8> values = to_floats(octet);
    values *= 1 / scale;
    return Format::encode(values);
  }

  static DEVICE void run(const Args& args) {
    const int token = blockIdx.x, at = blockIdx.y * blockDim.x + threadIdx.x;
    const int head = at / args.head_octets, octet = at % args.head_octets;
    if (head >= args.heads) return;
    const Cache<Format>& cache = args.cache;
    const int slot = args.slots[token];
    const auto key = encode(args.keys.at(token, head)[octet], cache.key_scale(head));
    const auto value = encode(args.values.at(token, head)[octet], cache.value_scale(head));
    if (slot < 0) return;
    const i64 to = cache.offset(slot / cache.page_slots, slot % cache.page_slots, head) + octet;
    cache.keys[to] = key;
    cache.values[to] = value;
  }
};

}  // namespace attention
