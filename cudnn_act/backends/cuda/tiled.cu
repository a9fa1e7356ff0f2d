// One result per element, where some operands are contiguous along the last axis but one.
//
// A block takes a square tile of the last two axes. Those operands are HELD: they pass through
// shared memory, so that every operand is read or written along its own contiguous axis.
//
// With only a few rows, as for the three channels of an image, a SKINNY tile has them all and is
// wider instead. A HELD operand's columns then follow one another, and are moved as one long column.

struct Geometry {
  Axis across, down;  // how many tiles lie along the last axis, and along the one before
  Axis line;          // the vectors in a row of a tile
  i64 tiles;
};

template <int K> constexpr int HELD_BEFORE = HELD_BEFORE<K - 1> + (ACCESSES[K - 1] == HELD);
template <> constexpr int HELD_BEFORE<0> = 0;

// Column after column. One unused word after every TILE spreads rows over the memory's banks too.
using Tile = real[TILE * (TILE + 1)];

// A thread's vector in the tiles, whose columns have `height` elements.
template <int V> struct Place {
  Tile* tiles;
  u32 height, row, column;

  // The element j columns further on.
  template <class O> INLINE real& at(O, int j = 0) const {
    const u32 n = (column + j) * height + row;
    return tiles[HELD_BEFORE<O::index>][n + (SKINNY ? n / TILE : column + j)];
  }
  template <class O> INLINE void get(O o, real* lanes) const {
#pragma unroll
    for (int j = 0; j < V; ++j) lanes[j] = at(o, j);
  }
  template <class O> INLINE void put(O o, const real* lanes) const {
#pragma unroll
    for (int j = 0; j < V; ++j) at(o, j) = lanes[j];
  }
};

template <int V, int N, bool> INLINE void kernel(const Arguments<Geometry>& a) {
  constexpr int ROWS_AXIS = RANK - 2, COLUMNS_AXIS = RANK - 1;
  __shared__ Tile tiles[HELD_BEFORE<OPERANDS>];
  const Geometry& g = a.geometry;
  const u32 per_line = SKINNY ? g.line.size : TILE / V;
  const u32 full_height = SKINNY ? a.axes[ROWS_AXIS].size : TILE, full_width = per_line * V;
#pragma unroll 1
  for (i64 tile = blockIdx.x; tile < g.tiles; tile += gridDim.x) {
    const Index strip = g.across.divide(tile), plane = g.down.divide(strip);
    const Index top = (strip - plane * Index(g.down.size)) * TILE;
    const Index left = (Index(tile) - strip * Index(g.across.size)) * full_width;
    const u32 height = at_most<Index>(Index(a.axes[ROWS_AXIS].size) - top, full_height);
    const u32 width = at_most<Index>(Index(a.axes[COLUMNS_AXIS].size) - left, full_width);
    Cursor corner = {};
    corner.template seek<0, ROWS_AXIS>(a, plane);

    // Calls `visit(cursor, place)` for the thread's vectors, which run down or across.
    auto for_vectors = [&](bool down, auto visit) {
#pragma unroll(N < 4 ? N : 4)
      for (int turn = 0; turn < N; ++turn) {
        const u32 n = turn * BLOCK + threadIdx.x;
        const u32 line = !SKINNY ? n / per_line : down ? 0 : g.line.divide(n);
        const u32 start = (n - line * per_line) * V;
        const u32 row = down ? start : line, column = down ? line : start;
        if (row >= (SKINNY && down ? height * width : height) || column >= width) continue;
        Cursor cursors[1] = {corner};
        cursors[0].template seek<ROWS_AXIS, COLUMNS_AXIS>(a, top + row);
        cursors[0].template seek<COLUMNS_AXIS, RANK>(a, left + column);
        visit(cursors, Place<V>{tiles, full_height, row, column});
      }
    };

    for_vectors(true, [&](const Cursor(&cursor)[1], Place<V> place) {
      for_operands<0, INPUTS>([&](auto o) {
        if constexpr (o.access == HELD) load<decltype(o), V>(cursor[0].address(a, o), &place.at(o));
      });
    });
    __syncthreads();
    for_vectors(false, [&](const Cursor(&cursor)[1], Place<V> place) {
      process<V, 1, false>(a, cursor, place);
    });
    __syncthreads();
    for_vectors(true, [&](const Cursor(&cursor)[1], Place<V> place) {
      for_operands<INPUTS, OPERANDS>([&](auto o) {
        if constexpr (o.access == HELD) store<decltype(o), V>(cursor[0].address(a, o), &place.at(o));
      });
    });
  }
}
