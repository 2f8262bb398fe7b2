// The GEMM for tens to hundreds of rows, which the tensor cores limit. See docs/gemm.md.
//
// A warp multiplies kRows rows by 64 columns, one column a lane and mma, and unpacks each weight
// once for all those rows. A block has kColumns / 64 warps side by side, and kDepth of those
// teams, each on its own chunk of a stage. Weights wait in registers and activations in two
// buffers of shared memory.
#include <turbomind/formats.cuh>
#include <turbomind/operands.cuh>
#include <turbomind/shares.cuh>
#include <volta/lanes.cuh>

namespace turbomind {

template <class Format, int kRows, int kColumns, int kDepth>
struct Batch {
  struct Args {
    Activations x;
    Weights weights;
    Output y;
    Shares shares;
  };

  // With 32 columns a warp, shared memory would deliver activations only just in time.
  static constexpr int kColumnSets = 2;
  static constexpr int kWarpColumns = kColumnSets * kWarp;
  static constexpr int kRowSets = kRows / 8;
  static constexpr int kTeam = kColumns / kWarpColumns;
  static constexpr int kThreads = kTeam * kDepth * kWarp;
  static constexpr int kRowOctets = kDepth * kOctets;
  static constexpr int kRowsAtOnce = kThreads / kRowOctets;
  static constexpr int kPasses = ceil_div(kRows, kRowsAtOnce);
  static_assert(kRows % 8 == 0 && kColumns % kWarpColumns == 0);

  using Sums = Floats<8>[kRowSets][kColumnSets];
  // Both are padded, so that the rows of one access fall in different banks.
  using RowBuffer = Half8[kRows][kRowOctets + 1];
  using SumBuffer = float[kDepth][8][kColumns + 16];

  static DEVICE int team() { return warp_index() / kTeam; }
  static DEVICE int warp_column() { return warp_index() % kTeam * kWarpColumns; }

  // One thread's part of a stage. A load that would pass an edge is skipped and leaves the zeros
  // that the stage starts with. That holds for the ragged end of K too, which is fetched first.
  struct Stage {
    typename Format::Packed weights[kColumnSets] = {};
    Half8 x[kPasses] = {};

    DEVICE void fetch(const Args& args, int tile, int stage) {
      const Lane lane;
      const int chunk = stage * kDepth + team();
      const int column = tile * kColumns + warp_column() + 8 * lane.product() + lane.line();
      const int columns_left = chunk < args.weights.chunks ? args.weights.columns - column : 0;
      const Format format(args.weights, chunk, column);
      UNROLL for (int set = 0; set < kColumnSets; ++set) {
        format.fetch_if(kWarp * set < columns_left, weights[set], kWarp * set);
      }
      const int octet = stage * kRowOctets + threadIdx.x % kRowOctets;
      const int row = blockIdx.y * kRows + threadIdx.x / kRowOctets;
      const int rows_left = octet < args.weights.chunks * kOctets ? args.x.rows - row : 0;
      UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        const int down = pass * kRowsAtOnce;
        load_if(down < rows_left, x[pass], args.x.row(row + down) + octet);
      }
    }

    DEVICE void share_rows(RowBuffer& buffer) const {
      UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        const int row = pass * kRowsAtOnce + threadIdx.x / kRowOctets;
        if (kRows % kRowsAtOnce != 0 && row >= kRows) break;
        buffer[row][threadIdx.x % kRowOctets] = x[pass];
      }
    }

    DEVICE void multiply(Sums& sums, const RowBuffer& buffer) const {
      UNROLL for (int octet = 0; octet < kOctets; ++octet) {
        Half8 b[kColumnSets];
        UNROLL for (int set = 0; set < kColumnSets; ++set) {
          b[set] = Format::unpack(weights[set], octet);
        }
        UNROLL for (int rows = 0; rows < kRowSets; ++rows) {
          const Half8 a = buffer[8 * rows + Lane().line()][team() * kOctets + octet];
          UNROLL for (int half = 0; half < 2; ++half) {
            UNROLL for (int set = 0; set < kColumnSets; ++set) {
              mma(sums[rows][set], half_of(a, half), half_of(b[set], half));
            }
          }
        }
      }
    }
  };

  // Adds the teams' sums in a fixed order, eight rows at a time.
  static DEVICE void finish(const Args& args, const Sums& sums, int tile, bool whole) {
    const Lane lane;
    UNROLL for (int rows = 0; rows < kRowSets; ++rows) {
      SumBuffer& buffer = shared_memory<SumBuffer>()[rows % 2];
      UNROLL for (int set = 0; set < kColumnSets; ++set) {
        UNROLL for (int i = 0; i < 8; i += 2) {
          const int column = warp_column() + kWarp * set + 8 * lane.product() + lane.sum_column(i);
          reinterpret_cast<Floats<2>&>(buffer[team()][lane.sum_row(i)][column]) = {
              sums[rows][set][i], sums[rows][set][i + 1]};
        }
      }
      sync_block();
      NO_UNROLL for (int at = 4 * threadIdx.x; at < 8 * kColumns; at += 4 * kThreads) {
        const int row = blockIdx.y * kRows + 8 * rows + at / kColumns, column = at % kColumns;
        if (row >= args.x.rows) break;
        Floats<4> total = {};
        UNROLL for (int from = 0; from < kDepth; ++from) {
          total += reinterpret_cast<const Floats<4>&>(buffer[from][at / kColumns][column]);
        }
        if (whole) {
          args.y.store(row, tile * kColumns + column, total);
        } else {
          *args.shares.partial(blockIdx.x, tile, row, column) = total;
        }
      }
    }
    sync_block();
  }

  static DEVICE void run_tile(const Args& args, int tile, int begin, int end) {
    RowBuffer* buffers = shared_memory<RowBuffer>();
    Sums sums = {};
    Stage next;
    next.fetch(args, tile, end - 1);
    NO_UNROLL for (int stage = end - 1; stage >= begin; --stage) {
      const Stage current = next;
      current.share_rows(buffers[stage & 1]);
      if (stage > begin) next.fetch(args, tile, stage - 1);
      sync_block();
      current.multiply(sums, buffers[stage & 1]);
    }
    sync_block();
    finish(args, sums, tile, end - begin == args.shares.stages);
  }

  static DEVICE void run(const Args& args) {
    const int stages = args.shares.stages;
    const int begin = args.shares.begin(blockIdx.x), end = args.shares.end(blockIdx.x);
    NO_UNROLL for (int tile = begin / stages; tile * stages < end; ++tile) {
      run_tile(args, tile, greater(begin - tile * stages, 0), lesser(end - tile * stages, stages));
    }
  }
};

}  // namespace turbomind
