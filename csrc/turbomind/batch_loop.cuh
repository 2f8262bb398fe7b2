// The main loop for tens to hundreds of rows, which the tensor cores limit. See docs/gemm.md.
//
// A warp multiplies kRows rows by 64 columns, one column a lane and mma, and unpacks each weight
// once for all those rows. A block has kColumns / 64 warps side by side, and kDepth of those
// teams, each on its own chunk of a stage. Weights wait in registers and activations in two
// buffers of shared memory.
#pragma once

#include <turbomind/formats.cuh>
#include <turbomind/operands.cuh>
#include <volta/lanes.cuh>

namespace turbomind {

// The part of a product that one pass of the loop works out.
struct Tile {
  int expert;
  int first_column;
  int rows;
  int begin, end;  // Stages of K.
};

template <class Format, int kRows, int kColumns, int kDepth>
struct BatchLoop {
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

  // A load that would pass an edge is skipped and leaves the zeros that these two start with. That
  // holds for the ragged end of K too, because it is fetched first.
  struct Columns {
    typename Format::Packed packed[kColumnSets] = {};

    DEVICE void fetch_if(bool wanted, const Weights& weights, const Tile& tile, int stage) {
      const Lane lane;
      const int chunk = stage * kDepth + team();
      const int column = tile.first_column + warp_column() + 8 * lane.product() + lane.line();
      const int left = wanted && chunk < weights.chunks ? weights.columns - column : 0;
      const Format format(weights, tile.expert, chunk, column);
      UNROLL for (int set = 0; set < kColumnSets; ++set) {
        format.fetch_if(kWarp * set < left, packed[set], kWarp * set);
      }
    }
  };

  struct Rows {
    Half8 octets[kPasses] = {};
    int sources[kPasses];  // Rows of x.
    int left;

    template <class Source>
    DEVICE Rows(int rows, Source source) : left(rows - threadIdx.x / kRowOctets) {
      UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        sources[pass] = source(pass * kRowsAtOnce + threadIdx.x / kRowOctets);
      }
    }

    DEVICE void fetch_if(bool wanted, const Activations& x, int chunks, int stage) {
      const int octet = stage * kRowOctets + threadIdx.x % kRowOctets;
      wanted = wanted && octet < chunks * kOctets;
      UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        load_if(wanted && pass * kRowsAtOnce < left, octets[pass], x.row(sources[pass]) + octet);
      }
    }

    DEVICE void share(RowBuffer& buffer) const {
      UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        const int row = pass * kRowsAtOnce + threadIdx.x / kRowOctets;
        if (kRows % kRowsAtOnce != 0 && row >= kRows) break;
        buffer[row][threadIdx.x % kRowOctets] = octets[pass];
      }
    }
  };

  // A step multiplies eight rows by eight k values.
  static constexpr int kSteps = kOctets * kRowSets;
  static constexpr int kStepsAhead = 2;

  static DEVICE Half8 operand(const RowBuffer& buffer, int step) {
    return buffer[step % kRowSets * 8 + Lane().line()][team() * kOctets + step / kRowSets];
  }

  // The warps of a scheduler leave each barrier together, so whatever follows it keeps the tensor
  // cores idle. All other work therefore stands among the steps, and the barrier comes early enough
  // for the next stage's first operands to be read under this stage's last steps.
  static DEVICE void multiply(Sums& sums, const Activations& x, Rows& rows, const Weights& weights,
                              const Tile& tile) {
    RowBuffer* buffers = shared_memory<RowBuffer>();
    const int begin = tile.begin, end = tile.end;
    Columns next;
    next.fetch_if(true, weights, tile, end - 1);
    rows.fetch_if(true, x, weights.chunks, end - 1);
    rows.share(buffers[(end - 1) & 1]);
    rows.fetch_if(end - 2 >= begin, x, weights.chunks, end - 2);
    sync_block();
    Half8 a[kStepsAhead], b[kColumnSets];
    UNROLL for (int i = 0; i < kStepsAhead; ++i) a[i] = operand(buffers[(end - 1) & 1], i);

    NO_UNROLL for (int stage = end - 1; stage >= begin; --stage) {
      const Columns current = next;
      UNROLL for (int step = 0; step < kSteps; ++step) {
        UNROLL for (int set = 0; set < kColumnSets; ++set) {
          if (step % kRowSets == 0) b[set] = Format::unpack(current.packed[set], step / kRowSets);
        }
        const Half8 now = a[step % kStepsAhead];
        const int ahead = step + kStepsAhead;
        if (ahead == kSteps) sync_block();
        a[step % kStepsAhead] = operand(buffers[(stage + ahead / kSteps) & 1], ahead % kSteps);
        UNROLL for (int i = 0; i < 2 * kColumnSets; ++i) {
          const int half = i / kColumnSets, set = i % kColumnSets;
          mma(sums[step % kRowSets][set], half_of(now, half), half_of(b[set], half));
        }
        if (step == 0) {
          next.fetch_if(stage - 1 >= begin, weights, tile, stage - 1);
          rows.share(buffers[(stage + 1) & 1]);
          rows.fetch_if(stage - 2 >= begin, x, weights.chunks, stage - 2);
        }
      }
    }
    sync_block();
  }

  // Adds the teams' sums in a fixed order, eight rows at a time.
  template <class Store>
  static DEVICE void finish(const Sums& sums, const Tile& tile, Store store) {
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
        const int row = 8 * rows + at / kColumns, column = at % kColumns;
        if (row >= tile.rows) break;
        Floats<4> total = {};
        UNROLL for (int from = 0; from < kDepth; ++from) {
          total += reinterpret_cast<const Floats<4>&>(buffer[from][at / kColumns][column]);
        }
        store(row, column, total);
      }
    }
    sync_block();
  }

  // source(row) names a row of x. store(row, column, sums) gets four columns, counted in the tile.
  template <class Source, class Store>
  static DEVICE void run(const Activations& x, const Weights& weights, const Tile& tile,
                         Source source, Store store) {
    Rows rows(tile.rows, source);
    Sums sums = {};
    multiply(sums, x, rows, weights, tile);
    finish(sums, tile, store);
  }
};

}  // namespace turbomind
