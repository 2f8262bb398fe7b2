// A dense layer on the decode loop.
#include <turbomind/dense.cuh>

namespace turbomind {

template <class Format, int kRows, int kColumns, int kDepth>
struct Decode {
  using Args = Dense;

  static DEVICE void run(const Args& args) {
    DecodeLoop<Format, kRows, kColumns, kDepth>::run(args);
  }
};

}  // namespace turbomind
