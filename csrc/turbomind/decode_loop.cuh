// The main loop for up to 16 rows, which memory bandwidth limits. See docs/gemm.md.
//
// A block computes kRows x kColumns of the result. K is cut into k tiles of four chunks, which the
// block's warps take in turn from the last one down. Each quad pair takes one chunk of the tile, so
// an activation that a lane loads serves all the columns of the block. With three warps:
//
//   K            ... | k tile n-3 | k tile n-2 | k tile n-1 | k tile n   |
//   warp             |     0      |     2      |     1      |     0      |
//   quad pair        | 0  1  2  3 | 0  1  2  3 | 0  1  2  3 | 0  1  2  3 |
//
// Within its chunk a lane loads columns mn(), mn() + 8, ... of the weights and rows mn(), mn() + 8
// of the activations, straight from global memory to registers. The loop has no barrier. Afterwards
// the quad pairs are reduced by shuffles, and the warps through shared memory.
//
// A Problem has `weights`, `chunks()`, `locate(chunk)`, `store(row, column, sums)`, and
// kExpertsVary, which says whether chunks differ in their expert and in the rows that take part.
#pragma once

#include <turbomind/weights/format.cuh>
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

  using Accumulators = Floats<8>[kRowSets][kColumnSets];
  using WarpPartials = Floats<2>[kRowSets * kColumnSets][kWarp];
  static constexpr int kWarpSharedBytes = sizeof(WarpPartials);

  // The shared memory that follows the loop's own.
  template <class T>
  static DEVICE T* shared_tail(int warps) {
    return reinterpret_cast<T*>(shared_memory<WarpPartials>() + warps);
  }

  // Each expert has factors of its own. So where chunks differ in their expert, the sums of each
  // chunk are scaled, and elsewhere only the total.
  template <class Problem>
  static constexpr bool kScalesChunks = Format::kHasFactors && Problem::kExpertsVary;
  template <class Problem>
  static constexpr bool kScalesTotal = Format::kHasFactors && !Problem::kExpertsVary;

  // The factors of the four columns that a lane has accumulators for in each set. N is even.
  struct ChunkFactors {
    Half4 bits[kColumnSets][2] = {};

    template <class Problem>
    DEVICE void fetch(const Problem& problem, u32 block, int chunk) {
      const bool inside = u32(chunk) < u32(problem.chunks());
      const int columns = problem.weights.columns, column = block * kColumns + Lane().acc_column(0);
      const int expert = problem.locate(inside ? chunk : 0).expert;
      const auto* from = reinterpret_cast<const Half4*>(problem.weights.factors) +
                         u32(expert * columns + column) / 2;
      UNROLL for (int i = 0; i < 2 * kColumnSets; ++i) {
        load_if(inside && column + 4 * i < columns, bits[i / 2][i % 2], from + 2 * i);
      }
    }

    DEVICE void add_scaled(Accumulators& sums, const Accumulators& terms) const {
      UNROLL for (int at = 0; at < 8 * kRowSets * kColumnSets; ++at) {
        const int rows = at / 8 / kColumnSets, set = at / 8 % kColumnSets, i = at % 8;
        sums[rows][set][i] += terms[rows][set][i] * bit_cast<float>(bits[set][i / 4][i % 2]);
      }
    }
  };

  // One lane's operands for a k tile. A load that would pass an edge is skipped, and leaves the
  // initial zeros. That also holds for the ragged end of K, because it is fetched first.
  struct Fragments {
    typename Format::Packed weights[kColumnSets] = {};
    Half8 x[kRowSets][kChunkVectors] = {};

    template <class Problem>
    DEVICE void fetch(const Problem& problem, u32 block, int chunk) {
      const bool inside = u32(chunk) < u32(problem.chunks());
      const Location at = problem.locate(inside ? chunk : 0);
      const int mn = Lane().mn(), column = block * kColumns + mn;
      const int columns_left = inside ? problem.weights.columns - column : 0;
      const Format format(problem.weights, at.expert, at.chunk, column);
      UNROLL for (int set = 0; set < kColumnSets; ++set) {
        format.fetch_if(8 * set < columns_left, weights[set], 8 * set);
      }
      UNROLL for (int set = 0; set < kRowSets; ++set) {
        const Half8* vectors = at.x.row(8 * set + mn) + at.chunk * kChunkVectors;
        const bool wanted = inside && (at.rows & 1 << (8 * set + mn));
        UNROLL for (int i = 0; i < kChunkVectors; ++i) {
          if (Problem::kExpertsVary) x[set][i] = {};
          load_if(wanted, x[set][i], vectors + i);
        }
      }
    }

    // With the scales of a copy, so that all four vectors share the work of preparing them.
    DEVICE Fragments with_scales_of(const Fragments& copy) const {
      Fragments mixed = *this;
      if constexpr (kDepth > 1) {
        UNROLL for (int set = 0; set < kColumnSets; ++set) {
          mixed.weights[set] = copy.weights[set];
          mixed.weights[set].words = weights[set].words;
        }
      }
      return mixed;
    }

    DEVICE void multiply(Accumulators& sums, int vec) const {
      UNROLL for (int set = 0; set < kColumnSets; ++set) {
        const Half8 b = Format::unpack(weights[set], vec);
        UNROLL for (int i = 0; i < 2 * kRowSets; ++i) {
          const int half = i / kRowSets, rows = i % kRowSets;
          mma(sums[rows][set], half_of(x[rows][vec], half), half_of(b, half));
        }
      }
    }
  };

  // Reduces the quad pairs by shuffles and then the warps through shared memory, in a fixed order.
  // Lane i has the `factors` of the block's columns 2i and 2i + 1.
  template <class Problem>
  static DEVICE void finish(const Problem& problem, u32 block, const Accumulators& sums,
                            Floats<2> factors, int warps) {
    constexpr int kSets = kRowSets * kColumnSets;
    const Lane lane;
    auto* partials = shared_memory<WarpPartials>();
    UNROLL for (int set = 0; set < kSets; ++set) {
      partials[warp_index()][set][lane.index] =
          reduce_quad_pairs(sums[set / kColumnSets][set % kColumnSets]);
    }
    sync_block();
    NO_UNROLL for (int set = warp_index(); set < kSets; set += warps) {
      Floats<2> total = {};
      NO_UNROLL for (int first = 0; first < warps; first += 4) {
        UNROLL for (int warp = first; warp < first + 4; ++warp) {
          total += warp < warps ? partials[warp][set][lane.index] : Floats<2>{};
        }
      }
      const int kept = 2 * lane.quad_pair();
      const int row = set / kColumnSets * 8 + lane.acc_row(kept);
      const int column = set % kColumnSets * 8 + lane.acc_column(kept);
      if constexpr (kScalesTotal<Problem>) {
        UNROLL for (int i = 0; i < 2; ++i) total[i] *= shuffle(factors[i], column / 2);
      }
      problem.store(row, block * kColumns + column, total);
    }
  }

  template <class Problem>
  static DEVICE void run(const Problem& problem, u32 block = blockIdx.x) {
    const int warps = blockDim.x / kWarp, step = warps * kQuadPairs;
    const int last_k_tile = ceil_div(problem.chunks(), kQuadPairs) - 1;
    int chunk = (last_k_tile - warp_index()) * kQuadPairs + Lane().quad_pair();

    // Volta has no asynchronous copy, so with kDepth = 2 the next k tile waits in registers. A warp
    // that needs one load waits for all that it has issued, so the fetch comes after the first
    // multiply. The branch around it keeps ptxas from moving it to the end of the loop. Unrolling
    // would save the copy, but overflow the instruction cache.
    Fragments next;
    next.fetch(problem, block, chunk);
    // Loaded now, so that the epilogue waits for no memory.
    Floats<2> factors = {};
    if constexpr (kScalesTotal<Problem>) {
      const int column = block * kColumns + minimum(2 * Lane().index, kColumns - 2);
      UNROLL for (int i = 0; i < 2; ++i) {
        factors[i] = problem.weights.factor(problem.locate(0).expert, column + i);
      }
    }
    ChunkFactors next_factors;
    if constexpr (kScalesChunks<Problem>) next_factors.fetch(problem, block, chunk);
    Accumulators sums = {};
    NO_UNROLL while (chunk >= 0) {
      const Fragments current = kDepth == 1 ? next : take(next);
      const Fragments first = next.with_scales_of(current);
      const bool copies_factors = kScalesChunks<Problem> && kDepth > 1;
      const ChunkFactors chunk_factors = copies_factors ? take(next_factors) : next_factors;
      Accumulators chunk_sums = {};
      chunk -= step;
      UNROLL for (int vec = 0; vec < kChunkVectors; ++vec) {
        (vec == 0 ? first : current).multiply(kScalesChunks<Problem> ? chunk_sums : sums, vec);
        if (kScalesChunks<Problem> && vec == kChunkVectors - 1) {
          chunk_factors.add_scaled(sums, chunk_sums);
        }
        if (vec == (kDepth == 1 ? kChunkVectors - 1 : 0) && chunk >= 0) {
          next.fetch(problem, block, chunk);
          if constexpr (kScalesChunks<Problem>) next_factors.fetch(problem, block, chunk);
        }
      }
    }
    finish(problem, block, sums, factors, warps);
  }
};

}  // namespace turbomind
