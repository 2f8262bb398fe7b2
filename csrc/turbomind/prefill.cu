// The two steps around cuBLAS, which is the fastest GEMM once there are many rows.
#include <turbomind/formats.cuh>
#include <turbomind/operands.cuh>
#include <volta/lanes.cuh>

namespace turbomind {

// Writes some columns as a [column][k] fp16 matrix. Columns past the layer's last are zero.
template <class Format>
struct Expand {
  struct Args {
    Weights weights;
    Half8* matrix;
    SLOT int first_column;
  };

  // A block turns 32 columns by 8 chunks in shared memory, so that a warp both reads and writes
  // 512 consecutive bytes.
  static constexpr int kChunks = kWarp / kOctets;

  static DEVICE void run(const Args& args) {
    auto* turned = shared_memory<Half8[kWarp + 1]>();
    const int lane = Lane().index, chunk = blockIdx.x * kChunks + warp_index();
    const int column = args.first_column + blockIdx.y * kWarp + lane;
    typename Format::Packed packed = {};
    const bool inside = chunk < args.weights.chunks && column < args.weights.columns;
    Format(args.weights, 0, chunk, column).fetch_if(inside, packed, 0);
    UNROLL for (int octet = 0; octet < kOctets; ++octet) {
      turned[lane][warp_index() * kOctets + octet] = Format::unpack(packed, octet);
    }
    sync_block();
    const int octets = args.weights.chunks * kOctets, octet = blockIdx.x * kWarp + lane;
    if (octet >= octets) return;
    UNROLL for (int i = 0; i < kOctets; ++i) {
      const int line = warp_index() * kOctets + i;
      args.matrix[i64(blockIdx.y * kWarp + line) * octets + octet] = turned[line][lane];
    }
  }
};

// Passes cuBLAS's result through the epilogue. What overflowed there saturates here.
struct Finish {
  struct Args {
    const Half8* sums;
    SLOT int row_octets;
    SLOT int first_column;
    Output y;
  };

  static DEVICE void run(const Args& args) {
    const int row = blockIdx.x, octet = blockIdx.y * blockDim.x + threadIdx.x;
    if (octet >= args.row_octets) return;
    const auto sums = args.sums[i64(row) * args.row_octets + octet];
    args.y.store(row, args.first_column + 8 * octet, to_floats(sums));
  }
};

}  // namespace turbomind
