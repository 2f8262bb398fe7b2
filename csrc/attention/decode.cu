// Attention for requests with a few new tokens, which memory limits. See docs/attention.md.
//
// A block takes eight rows of one KV head over one share of the context, and its warps take turns
// at the keys. Keys and values go straight from the cache to registers. The four products of an
// mma split the head between them, both for the scores and for the result.
#include <attention/splits.cuh>

namespace attention {

template <class Format, int kHead>
struct Decode {
  struct Args {
    Problem<Format> problem;
    Splits splits;
  };

  using Octet = typename Format::Octet;
  static constexpr int kWarps = 4;
  static constexpr int kOctets = kHead / 8;
  // A lane loads 16 bytes at once, unless a row of the cache is too short for eight such lanes.
  static constexpr int kWidth = lesser<int>(16 / sizeof(Octet), kOctets / 8);
  using Piece = Vector<Half2, kWidth * sizeof(Octet) / 4>;
  // Sixteen keys never cross a page, but at the largest head only eight fit in registers.
  static constexpr int kKeySets = kOctets * sizeof(Octet) > 256 ? 1 : 2;
  static constexpr int kKeys = 8 * kKeySets;

  // A lane's i-th octet of a row that kLanes lanes share, of which it is the `place`-th.
  template <int kLanes>
  static DEVICE int octet_at(int place, int i) {
    return (i / kWidth * kLanes + place) * kWidth + i % kWidth;
  }

  // Loads past the context are skipped, since unused slots may hold NaN. What they leave in the
  // registers is finite, and gets the weight 0.
  template <int kLanes, int kRows>
  struct Operand {
    static constexpr int kPieces = kOctets / kLanes / kWidth;
    Piece pieces[kRows][kPieces] = {};

    DEVICE void fetch(const Octet* from, int stride, int place, int keys_left) {
      UNROLL for (int row = 0; row < kRows; ++row) {
        const int down = row * kWarp / kLanes;
        const Piece* mine = reinterpret_cast<const Piece*>(from + down * stride) + place;
        const bool wanted = down < keys_left;
        UNROLL for (int i = 0; i < kPieces; ++i) load_if(wanted, pieces[row][i], mine + i * kLanes);
      }
    }

    DEVICE Half8 octet(int row, int i) const {
      const auto octets = bit_cast<Vector<Octet, kWidth>>(pieces[row][i / kWidth]);
      return Format::decode(octets[i % kWidth]);
    }
  };
  using Keys = Operand<4, kKeySets>;
  using Values = Operand<8, 2 * kKeySets>;
  using Sums = Floats<8>[kOctets / 8][2];

  static DEVICE int value_place() { return 2 * Lane().product() + Lane().half(); }

  // The lane that holds keys 2 * pair and 2 * pair + 1 of a row after add_products.
  static DEVICE int holder(int row, int pair) {
    return (row & 1) + 2 * (pair & 1) + 2 * (row & 2) + 4 * (pair & 2) + 4 * (row & 4);
  }

  static DEVICE Floats<2> score(const Half8 (&query)[kOctets / 4], const Keys& keys, int set) {
    Floats<8> sums[2] = {};
    UNROLL for (int i = 0; i < kOctets / 4; ++i) {
      const Half8 key = keys.octet(set, i);
      UNROLL for (int half = 0; half < 2; ++half) {
        mma(sums[half], half_of(query[i], half), half_of(key, half));
      }
    }
    sums[0] += sums[1];
    return add_products(sums[0]);
  }

  static DEVICE void add_values(Sums& sums, const Floats<2 * kKeySets>& weights, float shrink,
                                const Values& values) {
    const Lane lane;
    const float shrinks[] = {shuffle(shrink, holder(lane.sum_row(0), 0)),
                             shuffle(shrink, holder(lane.sum_row(2), 0))};
    UNROLL for (int i = 0; i < 2 * kOctets; ++i) {
      sums[i / 16][i / 8 % 2][i % 8] *= shrinks[i / 2 % 2];
    }
    UNROLL for (int row = 0; row < 2 * kKeySets; ++row) {
      const Half2 mine = to_half2(weights[row / 2 * 2], weights[row / 2 * 2 + 1]);
      const Half4 a = {shuffle(mine, holder(lane.line(), row % 2 * 2)),
                       shuffle(mine, holder(lane.line(), row % 2 * 2 + 1))};
      UNROLL for (int i = 0; i < kOctets / 8; ++i) {
        const Half8 b = values.octet(row, i);
        UNROLL for (int half = 0; half < 2; ++half) mma_by_rows(sums[i][half], a, half_of(b, half));
      }
    }
  }

  struct Shared {
    Floats<4> sums[kWarps][8][kHead / 4 + 1];
    Floats<2> softmax[kWarps][8];
  };

  static DEVICE void share_sums(const Sums& sums, const Softmax& softmax) {
    const Lane lane;
    Shared& shared = *shared_memory<Shared>();
    UNROLL for (int at = 0; at < 2 * kOctets; at += 2) {
      const int piece = at / 16, half = at / 8 % 2, i = at % 8;
      const int quad = 2 * octet_at<8>(2 * lane.product() + i / 4, piece) + half;
      auto* pairs = reinterpret_cast<Floats<2>*>(&shared.sums[warp_index()][lane.sum_row(i)][quad]);
      pairs[lane.index / 2 % 2] = {sums[piece][half][i], sums[piece][half][i + 1]};
    }
    const int row = lane.sum_row(2 * lane.product());
    const float mass = softmax.row_mass();
    if (lane.index == holder(row, 0)) shared.softmax[warp_index()][row] = {softmax.top, mass};
    sync_block();
  }

  static DEVICE void finish(const Args& args, const Request& request, int kv_head, int first_row,
                            bool whole) {
    const Shared& shared = *shared_memory<Shared>();
    const Queries& queries = args.problem.queries;
    const int rows = lesser(queries.rows(request) - first_row, 8);
    NO_UNROLL for (int at = threadIdx.x; at < rows * kHead / 4; at += kWarps * kWarp) {
      const int row = at / (kHead / 4), quad = at % (kHead / 4);
      Partial partial;
      UNROLL for (int warp = 0; warp < kWarps; ++warp) {
        partial.add(shared.sums[warp][row][quad], shared.softmax[warp][row]);
      }
      partial.sums *= args.problem.result_scale(kv_head);
      if (whole) {
        partial.store(queries.row(queries.out, request, kv_head, first_row + row), quad);
      } else {
        const int line = args.splits.line(queries, blockIdx.y, kv_head, first_row + row);
        args.splits.sums[line * (kHead / 4) + quad] = partial.sums;
        if (quad == 0) args.splits.softmax[line] = {partial.top, partial.mass};
      }
    }
  }

  static DEVICE void run(const Args& args) {
    const Problem<Format>& problem = args.problem;
    const Queries& queries = problem.queries;
    const Cache<Format>& cache = problem.cache;
    const Lane lane;
    const Share share = args.splits.share(queries, blockIdx.y);
    if (share.request < 0) return;
    const Request request = queries.requests[share.request];
    const int kv_head = blockIdx.x % queries.kv_heads;
    const int first_row = blockIdx.x / queries.kv_heads * 8;
    if (first_row >= queries.rows(request)) return;

    constexpr int kStep = kWarps * kKeys;
    const int base = queries.first_key(queries.position(request, 0)) / 16 * 16;
    const int length = 16 * ceil_div(request.length - base, 16 * share.count);
    const int end = lesser(base + (share.index + 1) * length, request.length);
    int key = base + share.index * length + warp_index() * kKeys;

    int page = 0, next_page = 0;
    problem.find_page_if(key < end, page, request, key);
    problem.find_page_if(key + kStep < end, next_page, request, key + kStep);
    Half8 query[kOctets / 4] = {};
    const Half8* query_row = queries.row(queries.in, request, kv_head, first_row + lane.line());
    UNROLL for (int i = 0; i < kOctets / 4; ++i) {
      const bool real = first_row + lane.line() < queries.rows(request);
      load_if(real, query[i], query_row + octet_at<4>(lane.product(), i));
    }

    Keys keys;
    Values values;
    const auto fetch = [&](auto& operand, const Octet* from, int place, int down, int first) {
      from += cache.offset(page, cache.slot_of(first) + down, kv_head);
      operand.fetch(from, cache.slot_stride, place, end - first - down);
    };
    fetch(keys, cache.keys, lane.product(), lane.line(), key);
    fetch(values, cache.values, value_place(), lane.k(), key);

    const float scale = problem.exponent_scale(kv_head);
    const int position = queries.position(request, first_row + lane.sum_row(2 * lane.product()));
    Softmax softmax;
    Sums sums = {};
    NO_UNROLL for (; key < end; key += kStep) {
      Floats<2 * kKeySets> scores;
      UNROLL for (int set = 0; set < kKeySets; ++set) {
        const Floats<2> two = score(query, keys, set);
        UNROLL for (int i = 0; i < 2; ++i) {
          const int at = key + 8 * set + lane.sum_column(2 * lane.product() + i);
          scores[2 * set + i] = queries.sees(position, at) ? two[i] : kMasked;
        }
      }
      page = next_page;
      problem.find_page_if(key + 2 * kStep < end, next_page, request, key + 2 * kStep);
      fetch(keys, cache.keys, lane.product(), lane.line(), key + kStep);
      const float shrink = softmax.weigh(scores, scale);
      add_values(sums, scores, shrink, values);
      fetch(values, cache.values, value_place(), lane.k(), key + kStep);
    }
    share_sums(sums, softmax);
    finish(args, request, kv_head, first_row, share.count == 1);
  }
};

}  // namespace attention
