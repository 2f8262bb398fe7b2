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
  using Operands = Vector<Half8, kColumnSets>;
  // Padded, so that the rows of one read fall in different banks.
  using RowBuffer = Half8[kRows][kRowOctets + 1];

  static constexpr int kSummedRows = lesser(kRows, 32);
  static constexpr int kSharedBytes =
      greater(2 * sizeof(RowBuffer), sizeof(float) * kDepth * kSummedRows * kColumns);

  static DEVICE int team() { return warp_index() / kTeam; }

  // Columns are dealt out so that each lane's sums are eight neighbours in each of its rows.
  static DEVICE int column_of(int place_in_team, int set, int in_product) {
    const int within = 4 * (in_product & 2) + 4 * set + (in_product & 4) / 2 + (in_product & 1);
    return place_in_team * kWarpColumns + 16 * Lane().product() + within;
  }

  // Past the ragged end of K, loads are skipped and leave the zeros that these two start with. Only
  // the first fetch of a tile can meet that end.
  struct Columns {
    typename Format::Packed packed[kColumnSets] = {};

    DEVICE void fetch_if(bool wanted, const Weights& weights, const Tile& tile, int stage) {
      const int column = tile.first_column + column_of(warp_index() % kTeam, 0, Lane().line());
      const Format format(weights, tile.expert, stage * kDepth + team(), column);
      UNROLL for (int set = 0; set < kColumnSets; ++set) {
        format.fetch_if(wanted && column + 4 * set < weights.columns, packed[set], 4 * set);
      }
    }

    DEVICE Operands unpack(int octet) const {
      return {Format::unpack(packed[0], octet), Format::unpack(packed[1], octet)};
    }
  };

  // Rows past the tile's last repeat it.
  struct Rows {
    Half8 octets[kPasses] = {};
    const Half8* sources[kPasses];

    template <class Source>
    DEVICE Rows(const Activations& x, int rows, Source source) {
      UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        const int row = lesser<int>(pass * kRowsAtOnce + threadIdx.x / kRowOctets, rows - 1);
        sources[pass] = x.row(source(row)) + threadIdx.x % kRowOctets;
      }
    }

    DEVICE void fetch_if(bool wanted, int stage) {
      UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        load_if(wanted, octets[pass], sources[pass] + stage * kRowOctets);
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

  static DEVICE void multiply_octet(Sums& sums, const RowBuffer& buffer, int octet,
                                    const Operands& b) {
    UNROLL for (int rows = 0; rows < kRowSets; ++rows) {
      const Half8 a = buffer[8 * rows + Lane().line()][team() * kOctets + octet];
      UNROLL for (int i = 0; i < 2 * kColumnSets; ++i) {
        const int half = i / kColumnSets, set = i % kColumnSets;
        mma(sums[rows][set], half_of(a, half), half_of(b[set], half));
      }
    }
  }

  // Volta has no asynchronous copy, so the next stage waits in registers while the tensor cores
  // work on this one. Its loads stand before the barrier, which the assembler cannot sink them
  // past.
  static DEVICE void multiply(Sums& sums, Rows& rows, const Weights& weights, const Tile& tile) {
    const int last = tile.end - 1, chunks_left = weights.chunks - last * kDepth;
    Columns next;
    next.fetch_if(team() < chunks_left, weights, tile, last);
    rows.fetch_if(int(threadIdx.x / kOctets % kDepth) < chunks_left, last);
    // Two stages a pass spare the copies from `next` to `current`.
    _Pragma("unroll 2") for (int stage = last; stage >= tile.begin; --stage) {
      RowBuffer& buffer = shared_memory<RowBuffer>()[stage & 1];
      const Columns current = next;
      Operands b = current.unpack(0);
      rows.share(buffer);
      next.fetch_if(stage > tile.begin, weights, tile, stage - 1);
      rows.fetch_if(stage > tile.begin, stage - 1);
      sync_block();
      UNROLL for (int octet = 0; octet < kOctets; ++octet) {
        if (octet > 0) b = current.unpack(octet);
        multiply_octet(sums, buffer, octet, b);
      }
    }
  }

  // Adds the teams' sums in a fixed order, kSummedRows at a time. A line is what the lanes of one
  // warp hold for one of their rows.
  template <class Store>
  static DEVICE void finish(const Sums& sums, const Tile& tile, Store store) {
    constexpr int kLines = kSummedRows / 4;
    auto* buffer = shared_memory<Floats<4>[kLines][kTeam][kColumnSets][kWarp]>();
    const Lane lane;
    UNROLL for (int first = 0; first < 2 * kRowSets; first += kLines) {
      const int lines = lesser(kLines, 2 * kRowSets - first);
      sync_block();
      UNROLL for (int i = 0; i < lines * kColumnSets; ++i) {
        const int line = i / kColumnSets, set = i % kColumnSets, at = line % 2 * 2;
        const Floats<8>& from = sums[(first + line) / 2][set];
        buffer[team()][line][warp_index() % kTeam][set][lane.index] = {from[at], from[at + 1],
                                                                       from[at + 4], from[at + 5]};
      }
      sync_block();
      NO_UNROLL for (int line = team(); line < lines; line += kDepth) {
        Vector<Floats<4>, kColumnSets> total;
        UNROLL for (int set = 0; set < kColumnSets; ++set) {
          total[set] = buffer[0][line][warp_index() % kTeam][set][lane.index];
          UNROLL for (int from = 1; from < kDepth; ++from) {
            total[set] += buffer[from][line][warp_index() % kTeam][set][lane.index];
          }
        }
        const int row = (first + line) / 2 * 8 + lane.sum_row(line % 2 * 2);
        const int column = column_of(warp_index() % kTeam, 0, lane.sum_column(0));
        if (row < tile.rows) store(row, column, bit_cast<Floats<8>>(total));
      }
    }
    sync_block();
  }

  // source(row) names a row of x. store(row, column, sums) gets eight columns, counted in the tile.
  template <class Source, class Store>
  static DEVICE void run(const Activations& x, const Weights& weights, const Tile& tile,
                         Source source, Store store) {
    Rows rows(x, tile.rows, source);
    Sums sums = {};
    multiply(sums, rows, weights, tile);
    finish(sums, tile, store);
  }
};

}  // namespace turbomind
