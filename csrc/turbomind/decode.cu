// The GEMM for a few rows, which has only to keep up with memory. See docs/gemm.md.
//
// A block owns kColumns columns and its warps share out K, a slab of four chunks at a time. The
// four products of an mma take one chunk each, so every activation that a lane loads serves all
// the columns of the block. Both operands go straight from global memory to registers.
#include <turbomind/formats.cuh>
#include <turbomind/operands.cuh>
#include <volta/lanes.cuh>

namespace turbomind {

template <class Format, int kRows, int kColumns, int kDepth>
struct Decode {
  struct Args {
    Activations x;
    Weights weights;
    Output y;
  };

  static constexpr int kRowSets = kRows / 8;
  static constexpr int kColumnSets = kColumns / 8;
  static_assert(kRows % 8 == 0 && kColumns % 8 == 0);

  using Sums = Floats<8>[kRowSets][kColumnSets];

  // One lane's part of a slab. A load that would pass an edge is skipped and leaves the zeros that
  // the slab starts with. That holds for the ragged end of K too, because it is fetched first.
  struct Slab {
    typename Format::Packed weights[kColumnSets] = {};
    Half8 x[kRowSets][kOctets] = {};

    DEVICE void fetch(const Args& args, int chunk) {
      const bool inside = u32(chunk) < u32(args.weights.chunks);
      const int line = Lane().line(), column = blockIdx.x * kColumns + line;
      const int columns_left = inside ? args.weights.columns - column : 0;
      const int rows_left = inside ? args.x.rows - line : 0;
      const Format format(args.weights, chunk, column);
      UNROLL for (int set = 0; set < kColumnSets; ++set) {
        format.fetch_if(8 * set < columns_left, weights[set], 8 * set);
      }
      UNROLL for (int set = 0; set < kRowSets; ++set) {
        const Half8* octets = args.x.row(8 * set + line) + chunk * kOctets;
        UNROLL for (int i = 0; i < kOctets; ++i) load_if(8 * set < rows_left, x[set][i], octets + i);
      }
    }

    DEVICE void multiply(Sums& sums) const {
      UNROLL for (int octet = 0; octet < kOctets; ++octet) {
        UNROLL for (int set = 0; set < kColumnSets; ++set) {
          const Half8 b = Format::unpack(weights[set], octet);
          UNROLL for (int half = 0; half < 2; ++half) {
            UNROLL for (int rows = 0; rows < kRowSets; ++rows) {
              mma(sums[rows][set], half_of(x[rows][octet], half), half_of(b, half));
            }
          }
        }
      }
    }
  };

  // Adds the products by shuffles and then the warps through shared memory, in a fixed order.
  static DEVICE void finish(const Args& args, const Sums& sums, int warps) {
    constexpr int kSets = kRowSets * kColumnSets;
    const Lane lane;
    auto* shares = shared_memory<Floats<2>[kSets][kWarp]>();
    UNROLL for (int set = 0; set < kSets; ++set) {
      shares[warp_index()][set][lane.index] =
          add_products(sums[set / kColumnSets][set % kColumnSets]);
    }
    sync_block();
    NO_UNROLL for (int set = warp_index(); set < kSets; set += warps) {
      Floats<2> total = {};
      NO_UNROLL for (int first = 0; first < warps; first += 4) {
        UNROLL for (int warp = first; warp < first + 4; ++warp) {
          total += warp < warps ? shares[warp][set][lane.index] : Floats<2>{};
        }
      }
      const int kept = 2 * lane.product();
      const int row = set / kColumnSets * 8 + lane.sum_row(kept);
      const int column = blockIdx.x * kColumns + set % kColumnSets * 8 + lane.sum_column(kept);
      if (row < args.x.rows) args.y.store(row, column, total);
    }
  }

  static DEVICE void run(const Args& args) {
    const int warps = blockDim.x / kWarp, step = warps * kProducts;
    const int last_slab = ceil_div(args.weights.chunks, kProducts) - 1;
    int chunk = (last_slab - warp_index()) * kProducts + Lane().product();

    // Volta has no asynchronous copy, so the next slabs wait in registers. A fetch follows the
    // multiply that frees its registers: put before one, the assembler sinks it to the end.
    Slab slabs[kDepth];
    UNROLL for (int i = 0; i < kDepth; ++i) slabs[i].fetch(args, chunk - i * step);
    Sums sums = {};
    NO_UNROLL while (chunk >= 0) {
      UNROLL for (Slab& slab : slabs) {
        slab.multiply(sums);
        slab.fetch(args, chunk - kDepth * step);
        chunk -= step;
        if (chunk < 0) break;
      }
    }
    finish(args, sums, warps);
  }
};

}  // namespace turbomind
