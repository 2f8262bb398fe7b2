// The main loop for a few rows, which has only to keep up with memory. See docs/gemm.md.
//
// A block owns kColumns columns and its warps share out K, a slab of four chunks at a time. The
// four products of an mma take one chunk each, so every activation that a lane loads serves all
// the columns of the block. Both operands go straight from global memory to registers.
//
// A Problem has `weights`, `chunks()`, `locate(chunk)`, `store(row, column, sums)`, and kRowsVary
// if not every chunk has the same rows.
#pragma once

#include <turbomind/formats.cuh>
#include <turbomind/operands.cuh>
#include <volta/lanes.cuh>

namespace turbomind {

// Where the operands of one chunk of K lie.
struct Location {
  int expert;
  int chunk;  // Within that expert.
  Activations x;
  u32 rows;  // A bit for each row that takes part.
};

template <class Format, int kRows, int kColumns, int kDepth>
struct DecodeLoop {
  static constexpr int kRowSets = kRows / 8;
  static constexpr int kColumnSets = kColumns / 8;
  static_assert(kRows % 8 == 0 && kColumns % 8 == 0);

  using Sums = Floats<8>[kRowSets][kColumnSets];

  // One lane's part of a slab. A load that would pass an edge is skipped and leaves the zeros that
  // the slab starts with. That holds for the ragged end of K too, because it is fetched first.
  struct Slab {
    typename Format::Packed weights[kColumnSets] = {};
    Half8 x[kRowSets][kOctets] = {};

    template <class Problem>
    DEVICE void fetch(const Problem& problem, u32 block, int chunk) {
      const bool inside = u32(chunk) < u32(problem.chunks());
      const Location at = problem.locate(inside ? chunk : 0);
      const int line = Lane().line(), column = block * kColumns + line;
      const int columns_left = inside ? problem.weights.columns - column : 0;
      const Format format(problem.weights, at.expert, at.chunk, column);
      UNROLL for (int set = 0; set < kColumnSets; ++set) {
        format.fetch_if(8 * set < columns_left, weights[set], 8 * set);
      }
      UNROLL for (int set = 0; set < kRowSets; ++set) {
        const Half8* octets = at.x.row(8 * set + line) + at.chunk * kOctets;
        const bool wanted = inside && (at.rows & 1 << (8 * set + line));
        UNROLL for (int i = 0; i < kOctets; ++i) {
          if (Problem::kRowsVary) x[set][i] = {};
          load_if(wanted, x[set][i], octets + i);
        }
      }
    }

    DEVICE void multiply(Sums& sums, int octet) const {
      UNROLL for (int set = 0; set < kColumnSets; ++set) {
        const Half8 b = Format::unpack(weights[set], octet);
        UNROLL for (int i = 0; i < 2 * kRowSets; ++i) {
          const int half = i / kRowSets, rows = i % kRowSets;
          mma(sums[rows][set], half_of(x[rows][octet], half), half_of(b, half));
        }
      }
    }
  };

  // Adds the products by shuffles and then the warps through shared memory, in a fixed order.
  template <class Problem>
  static DEVICE void finish(const Problem& problem, u32 block, const Sums& sums, int warps) {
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
      const int column = block * kColumns + set % kColumnSets * 8 + lane.sum_column(kept);
      problem.store(row, column, total);
    }
  }

  template <class Problem>
  static DEVICE void run(const Problem& problem, u32 block = blockIdx.x) {
    const int warps = blockDim.x / kWarp, step = warps * kProducts;
    const int last_slab = ceil_div(problem.chunks(), kProducts) - 1;
    int chunk = (last_slab - warp_index()) * kProducts + Lane().product();

    // Volta has no asynchronous copy, so with kDepth = 2 the next slab waits in registers. A warp
    // that needs one load waits for all that it has sent, so the fetch follows the first octet. The
    // branch around it keeps the assembler from sinking it to the end.
    Slab slabs[kDepth];
    slabs[0].fetch(problem, block, chunk);
    Sums sums = {};
    NO_UNROLL while (chunk >= 0) {
      UNROLL for (int i = 0; i < kDepth; ++i) {
        chunk -= step;
        UNROLL for (int octet = 0; octet < kOctets; ++octet) {
          slabs[i].multiply(sums, octet);
          if (octet == (kDepth == 1 ? kOctets - 1 : 0) && chunk >= 0) {
            slabs[(i + 1) % kDepth].fetch(problem, block, chunk);
          }
        }
        if (chunk < 0) break;
      }
    }
    finish(problem, block, sums, warps);
  }
};

}  // namespace turbomind
