// Attention for requests with many new tokens, which the tensor cores limit. See docs/attention.md.
//
// A block takes kRows rows of one KV head through their keys, 32 at a time. Four scoring warps hold
// the queries in registers and turn each tile of keys into softmax weights. Four summing warps hold
// the result, add the values of the tile before, and bring in the next ones. Each scheduler has one
// warp of either kind, so its tensor cores stay busy during the softmax.
#include <attention/problem.cuh>

namespace attention {

template <class Format, int kHead, int kRows>
struct Prefill {
  using Args = Problem<Format>;

  static constexpr int kKeys = 32;
  static constexpr int kOctets = kHead / 8;
  static constexpr int kTeam = 4;

  // Two of each, for even and odd tiles. The padding keeps every read free of bank conflicts.
  struct Shared {
    Half8 keys[2][kKeys][kOctets + 2];
    Half8 values[2][kKeys][kOctets + 1];
    Half8 weights[2][kRows][kKeys / 8 + 1];
    float factors[2][kRows];  // For the sums so far, and after the last tile for the result.
  };

  struct Work {
    Request request;
    int kv_head;
    int first_row;
    int base, end;  // The keys that any of the rows sees, from a multiple of 16 on.
    int tiles;
  };

  // Brings the tiles of keys or of values into shared memory. Eight threads share a key in either
  // half of a tile. Loads outside the context are skipped, since those slots may hold NaN. What
  // they leave is finite, and gets the weight 0.
  struct Carrier {
    const Args& args;
    const Work& work;
    const typename Format::Octet* cached;
    typename Format::Octet octets[2][kOctets / 8] = {};
    int pages[2] = {};  // Of the tile that is fetched next.

    static DEVICE int key() { return threadIdx.x / 8 % 16; }
    static DEVICE int octet() { return threadIdx.x % 8; }

    DEVICE Carrier(const Args& args, const Work& work, const typename Format::Octet* cached)
        : args(args), work(work), cached(cached + octet()) {
      find_pages(work.base);
      fetch(work.base);
    }

    DEVICE void find_pages(int first) {
      UNROLL for (int i = 0; i < 2; ++i) {
        args.find_page_if(first + 16 * i < work.end, pages[i], work.request, first + 16 * i);
      }
    }

    DEVICE void fetch(int first) {
      const Cache<Format>& cache = args.cache;
      UNROLL for (int half = 0; half < 2; ++half) {
        const u32 slot = cache.slot_of(first + 16 * half) + key();
        const auto* from = cached + cache.offset(pages[half], slot, work.kv_head);
        const bool wanted = first + 16 * half + key() < work.end;
        UNROLL for (int i = 0; i < kOctets / 8; ++i) load_if(wanted, octets[half][i], from + 8 * i);
      }
      find_pages(first + kKeys);
    }

    // Hands over one tile and sends for the next.
    template <int kPitch>
    DEVICE void deliver(int tile, Half8 (&buffers)[2][kKeys][kPitch]) {
      UNROLL for (int at = 0; at < kOctets / 4; ++at) {
        const int half = at % 2, i = at / 2;
        buffers[tile & 1][16 * half + key()][8 * i + octet()] = Format::decode(octets[half][i]);
      }
      fetch(work.base + (tile + 1) * kKeys);
    }
  };

  // A scoring warp has kPairs pairs of eight rows. Its products split the head kSplit ways, so that
  // a key which a lane reads serves 16 rows. Product p takes row set i ^ (p & 1) as its i-th and
  // key set j ^ (p >> 1) as its j-th: then all lanes add up the products with the same registers.
  struct Scorer {
    static constexpr int kPairs = kRows / kTeam / 16;
    static constexpr int kHeld = 2 / kPairs;  // The sets of a pair whose queries a lane holds.
    static constexpr int kSplit = 2 * kHeld;
    static constexpr int kPieces = kOctets / kSplit;
    Half8 queries[kPairs][kHeld][kPieces] = {};
    Softmax softmax[kPairs][2];

    static DEVICE int row(int pair, int set, int line) {
      return (warp_index() * kPairs + pair) * 16 + 8 * (set ^ Lane().product() % 2) + line;
    }
    static DEVICE int octet(int piece) { return kSplit * piece + Lane().product() / kPairs; }

    DEVICE Scorer(const Queries& all, const Work& work) {
      UNROLL for (int j = 0; j < 2; ++j) {
        const int pair = j / kHeld, set = j % kHeld;
        const int mine = work.first_row + row(pair, set, Lane().line());
        const Half8* from = all.row(all.in, work.request, work.kv_head, mine);
        UNROLL for (int i = 0; i < kPieces; ++i) {
          load_if(mine < all.rows(work.request), queries[pair][set][i], from + octet(i));
        }
      }
    }

    // A lane ends with eight scores for each of its rows. This is the key of the i-th.
    static DEVICE int key_of(int i) {
      return 16 * (i / 4) + 8 * (Lane().product() / 2) + Lane().sum_column((i & 1) + 2 * (i & 2));
    }

    DEVICE void score(Floats<8> (&scores)[kPairs][2],
                      const Half8 (&keys)[kKeys][kOctets + 2]) const {
      const Lane lane;
      UNROLL for (int sixteen = 0; sixteen < 2; ++sixteen) {
        Floats<8> sums[2][kPairs][kHeld] = {};
        UNROLL for (int i = 0; i < 2 * kPieces; ++i) {
          const int piece = i / 2, key_set = i % 2;
          const int key = 16 * sixteen + 8 * (key_set ^ lane.product() / 2) + lane.line();
          const Half8 b = keys[key][octet(piece)];
          UNROLL for (int j = 0; j < 4; ++j) {
            const int half = j / 2, pair = j % 2 / kHeld, set = j % kHeld;
            const Half4 a = half_of(queries[pair][set][piece], half);
            mma(sums[key_set][pair][set], a, half_of(b, half));
          }
        }
        UNROLL for (int j = 0; j < 8 * kPairs; ++j) {
          const int pair = j / 8, i = j % 8;
          float mine = sums[0][pair][0][i], theirs = sums[1][pair][0][i];
          if constexpr (kHeld == 2) {
            mine += shuffle_xor(sums[0][pair][1][i], 4);
            theirs += shuffle_xor(sums[1][pair][1][i], 4);
          }
          scores[pair][i / 2 % 2][4 * sixteen + i / 4 * 2 + i % 2] = mine + shuffle_xor(theirs, 8);
        }
      }
    }

    DEVICE void run(const Args& args, const Work& work, Shared& shared) {
      const Lane lane;
      const Queries& all = args.queries;
      const float scale = args.exponent_scale(work.kv_head);
      // Every row sees the keys from the one to the other.
      const int seen_from = all.first_key(work.end - 1);
      const int seen_to = all.position(work.request, work.first_row);
      sync_roles();
      NO_UNROLL for (int tile = 0; tile < work.tiles; ++tile) {
        const int first_key = work.base + tile * kKeys;
        Floats<8> scores[kPairs][2];
        score(scores, shared.keys[tile & 1]);
        if (first_key < seen_from || first_key + kKeys - 1 > seen_to) {
          UNROLL for (int j = 0; j < 2 * kPairs; ++j) {
            const int mine = work.first_row + row(j / 2, 0, lane.sum_row(j % 2 * 2));
            const int position = all.position(work.request, mine);
            UNROLL for (int i = 0; i < 8; ++i) {
              if (!all.sees(position, first_key + key_of(i))) scores[j / 2][j % 2][i] = kMasked;
            }
          }
        }
        const int eight = lane.product() / 2 * 2 + lane.index / 2 % 2;
        float shrinks[2 * kPairs];
        UNROLL for (int j = 0; j < 2 * kPairs; ++j) {
          shrinks[j] = softmax[j / 2][j % 2].weigh(scores[j / 2][j % 2], scale);
        }
        UNROLL for (int j = 0; j < 2 * kPairs; ++j) {
          const int mine = row(j / 2, 0, lane.sum_row(j % 2 * 2));
          shared.weights[tile & 1][mine][eight] = to_half8(scores[j / 2][j % 2]);
          if (eight == 0) shared.factors[tile & 1][mine] = shrinks[j];
        }
        sync_roles();
      }
      UNROLL for (int j = 0; j < 2 * kPairs; ++j) {
        const float factor = args.result_scale(work.kv_head) / softmax[j / 2][j % 2].row_mass();
        const int mine = row(j / 2, 0, lane.sum_row(j % 2 * 2));
        if ((lane.index & (2 + 8)) == 0) shared.factors[work.tiles & 1][mine] = factor;
      }
      sync_roles();
    }
  };

  // A summing warp has 64 columns of kSets * 16 rows. Its products stand two by two.
  struct Summer {
    static constexpr int kAcross = kHead / 64;
    static constexpr int kSets = kRows / (kTeam / kAcross) / 16;
    Floats<8> sums[kSets][2][2] = {};

    static DEVICE int row(int set, int line) {
      return (warp_index() % kTeam / kAcross * kSets + set) * 16 + Lane().product() / 2 * 8 + line;
    }
    static DEVICE int octet(int set, int half) {
      return warp_index() % kAcross * 8 + 4 * set + Lane().product() % 2 * 2 + half;
    }

    DEVICE void scale(const float (&factors)[kRows]) {
      UNROLL for (int j = 0; j < 2 * kSets; ++j) {
        const float factor = factors[row(j / 2, Lane().sum_row(j % 2 * 2))];
        UNROLL for (int i = 0; i < 16; ++i) {
          sums[j / 2][i / 8][i / 4 % 2][i / 2 % 2 * 4 + j % 2 * 2 + i % 2] *= factor;
        }
      }
    }

    // The weights stand in the order of Scorer::key_of, and the values are read to match.
    DEVICE void add(const Shared& shared, int parity, int eight) {
      const Lane lane;
      Half8 a[kSets];
      UNROLL for (int set = 0; set < kSets; ++set) {
        a[set] = shared.weights[parity][row(set, lane.line())][eight];
      }
      UNROLL for (int j = 0; j < 4; ++j) {
        const int half = j / 2, columns = j % 2;
        const int key = 16 * half + eight / 2 * 8 + eight % 2 * 2 + lane.k() / 2 * 4 + lane.k() % 2;
        const Half8 b = shared.values[parity][key][octet(columns, lane.half())];
        UNROLL for (int i = 0; i < 2 * kSets; ++i) {
          mma_by_rows(sums[i / 2][columns][i % 2], half_of(a[i / 2], half), half_of(b, i % 2));
        }
      }
    }

    DEVICE void store(const Queries& all, const Work& work) const {
      const Lane lane;
      UNROLL for (int j = 0; j < 2 * kSets; ++j) {
        const int mine = work.first_row + row(j / 2, lane.sum_row(j % 2 * 2));
        if (mine >= all.rows(work.request)) continue;
        Half8* to = all.row(all.out, work.request, work.kv_head, mine);
        UNROLL for (int i = 0; i < 8; ++i) {
          const Floats<8>& from = sums[j / 2][i / 4][i % 2];
          const int half = i / 2 % 2, at = 4 * half + j % 2 * 2;
          to[octet(i / 4, half)][i % 2 * 2 + lane.index / 2 % 2] = to_half2(from[at], from[at + 1]);
        }
      }
    }

    DEVICE void run(const Args& args, const Work& work, Shared& shared) {
      Carrier keys(args, work, args.cache.keys), values(args, work, args.cache.values);
      keys.deliver(0, shared.keys);
      sync_roles();
      keys.deliver(1, shared.keys);
      values.deliver(0, shared.values);
      sync_roles();
      NO_UNROLL for (int tile = 0; tile < work.tiles; ++tile) {
        keys.deliver(tile + 2, shared.keys);
        values.deliver(tile + 1, shared.values);
        scale(shared.factors[tile & 1]);
        UNROLL for (int eight = 0; eight < kKeys / 8; ++eight) add(shared, tile & 1, eight);
        sync_roles();
      }
      scale(shared.factors[work.tiles & 1]);
      store(args.queries, work);
    }
  };

  static DEVICE void run(const Args& args) {
    const Queries& queries = args.queries;
    // Later rows see more keys, so they start first.
    const int slot = gridDim.x / queries.kv_heads - 1 - blockIdx.x / queries.kv_heads;
    Work work;
    work.request = queries.requests.at_slot(slot, queries.group, kRows);
    work.kv_head = blockIdx.x % queries.kv_heads;
    const int first_slot = queries.requests.first_slot(work.request.index, queries.group, kRows);
    work.first_row = (slot - first_slot) * kRows;
    const int end_row = lesser(work.first_row + kRows, queries.rows(work.request));
    if (!work.request.prefills() || work.first_row >= end_row) return;
    work.base = queries.first_key(queries.position(work.request, work.first_row)) / 16 * 16;
    work.end = queries.position(work.request, end_row - 1) + 1;
    work.tiles = ceil_div(work.end - work.base, kKeys);

    Shared& shared = *shared_memory<Shared>();
    if (warp_index() < kTeam) {
      Scorer(queries, work).run(args, work, shared);
    } else {
      Summer().run(args, work, shared);
    }
  }
};

}  // namespace attention
