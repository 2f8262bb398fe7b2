// The first launch of prefill: the convolution, SiLU, and the normalisation of q and k.
#include <deltanet/chunks.cuh>

namespace deltanet {

struct Convolve {
  using Args = ChunkArgs;

  // A block takes one head of one chunk, and each of its four warps a quarter of the tokens.
  static constexpr int kTokens = kChunk / 4;

  static DEVICE void run(const Args& args) {
    const Layer& layer = args.layer;
    const Chunk chunk(layer, blockIdx.x);
    const int first = chunk.first + warp_index() * kTokens, end = chunk.first + chunk.tokens;
    if (first >= end) return;
    const int channel = blockIdx.y * kHead + 4 * Lane().index;
    Convolution convolution(layer, chunk.request, channel, first);
    // Reading past the end is avoided without a branch, so that all loads go out together.
    Half4 inputs[kTokens];
    UNROLL for (int i = 0; i < kTokens; ++i) {
      inputs[i] = convolution.inputs[lesser(first + i, end - 1)];
    }
    UNROLL for (int i = 0; i < kTokens; ++i) {
      Floats<4> values = convolution.next(inputs[i]);
      if (channel < layer.v_channel(0)) values *= to_unit(values);
      Half* to = args.chunks.mixed + i64(chunk.request.start + first + i) * layer.channels();
      if (first + i < end) *reinterpret_cast<Vector<Half, 4>*>(to + channel) = to_halves(values);
    }
  }
};

}  // namespace deltanet
