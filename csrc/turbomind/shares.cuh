// How the batch GEMM deals its work out, which its reduction has to know as well.
//
// The stages of all column tiles stand in one line, and each block takes the next `length` of
// them, so that every SM has the same work whatever N is. A block that gets only part of a tile
// leaves its fp32 sums in `partials`. That can happen to its first tile and to its last.
#pragma once

#include <volta/intrinsics.cuh>

namespace turbomind {

using namespace volta;

struct Shares {
  float* partials;  // [block][first or last tile][row][column of the tile]
  SLOT int length;
  SLOT int stages;  // Of one tile.
  SLOT int tiles;
  SLOT int tile_columns;
  SLOT int rows;

  DEVICE int begin(int block) const { return block * length; }
  DEVICE int end(int block) const { return lesser(begin(block + 1), tiles * stages); }

  template <int kCount>
  DEVICE Floats<kCount>* partial(int block, int tile, int row, int column) const {
    const int slot = 2 * block + (begin(block) < tile * stages);
    const int at = (slot * rows + row) * tile_columns + column;
    return reinterpret_cast<Floats<kCount>*>(partials + at);
  }
};

}  // namespace turbomind
