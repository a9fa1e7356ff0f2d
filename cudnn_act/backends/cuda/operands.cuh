// Finding, loading and storing operands. They are numbered inputs first, then outputs, then sums.

constexpr int OPERANDS = INPUTS + OUTPUTS + SUMS;

// An axis, with the constants that turn a division by its size into a multiplication.
struct Axis {
  i64 size;
  u64 magic;  // ceil(2^(bits of an Index - 1 + shift) / size)
  i64 shift;  // ceil(log2(size))

  INLINE Index divide(Index index) const {
    if constexpr (sizeof(Index) == 4) return __umulhi(2 * index, u32(magic)) >> u32(shift);
    else return __umul64hi(2 * u64(index), magic) >> shift;
  }
};

template <class Geometry> struct Arguments {
  char* data[OPERANDS];
  Geometry geometry;
  Axis axes[RANK];
  i64 strides[OPERANDS][RANK];  // in bytes
  real uniforms[UNIFORMS ? UNIFORMS : 1];
};

template <int K> struct Operand {
  static constexpr int index = K;
  static constexpr Type type = TYPES[K];
  static constexpr Access access = ACCESSES[K];
  static constexpr int width = SECONDS[K] ? 2 : 1;  // elements at each index
  static constexpr int size = width * SIZE<type>;
  static constexpr int second = SECONDS[K];  // the formula's number for the second of them
};

// Calls `visit(Operand<K>{})` for K in [FIRST, END).
template <int FIRST, int END, class F> INLINE void for_operands(F visit) {
  if constexpr (FIRST < END) {
    visit(Operand<FIRST>{});
    for_operands<FIRST + 1, END>(visit);
  }
}

// A place in the index space, and each operand's offset there. What goes unused costs nothing.
struct Cursor {
  i64 flat;
  Index offset[OPERANDS], coordinate[RANK];

  template <class A, class O> INLINE char* address(const A& a, O) const {
    return a.data[O::index] + (O::access == DENSE && !SUMS ? flat * O::size : offset[O::index]);
  }

  // Move by a flat index into the axes [FIRST, END).
  template <int FIRST, int END, class A> INLINE void seek(const A& a, const i64 index) {
    Index rest = flat = index;
#pragma unroll
    for (int d = END - 1; d >= FIRST; --d) {
      const Index outer = d > FIRST ? a.axes[d].divide(rest) : 0;
      coordinate[d] = rest - outer * Index(a.axes[d].size);
      rest = outer;
#pragma unroll
      for (int k = 0; k < OPERANDS; ++k) offset[k] += coordinate[d] * Index(a.strides[k][d]);
    }
  }

  // Move on by one along axis D, carrying like an odometer.
  template <int D, class A> INLINE void step(const A& a) {
    const bool wraps = D > 0 && coordinate[D] + 1 == Index(a.axes[D].size);
    const Index by = wraps ? -coordinate[D] : 1;
    coordinate[D] += by;
#pragma unroll
    for (int k = 0; k < OPERANDS; ++k) offset[k] += by * Index(a.strides[k][D]);
    if constexpr (D > 0) {
      if (wraps) step<D - 1>(a);
    }
  }
};

// Dense data is touched once, so it may be marked as the first to be evicted.
template <bool ONCE, class T> INLINE T fetch(const char* at) {
  if constexpr (ONCE && STREAMING) return __ldcs(reinterpret_cast<const T*>(at));
  else return *reinterpret_cast<const T*>(at);
}

template <bool ONCE, class T> INLINE void put(char* at, T value) {
  if constexpr (ONCE && STREAMING) __stcs(reinterpret_cast<T*>(at), value);
  else *reinterpret_cast<T*>(at) = value;
}

// One element of an operand of pairs. A pair need not be aligned to its own size.
template <class O> struct Element : O {
  static constexpr int width = 1, size = SIZE<O::type>;
};

// The elements at V neighbouring indices as they are stored, in accesses of up to 16 bytes.
template <class O, int V> INLINE void load_words(const char* at, u32* w) {
  constexpr int BYTES = V * O::size;
  constexpr bool ONCE = O::access == DENSE;
  if constexpr (BYTES >= 16) {
#pragma unroll
    for (int n = 0; n < BYTES / 4; n += 4) {
      const uint4 v = fetch<ONCE, uint4>(at + 4 * n);
      w[n] = v.x, w[n + 1] = v.y, w[n + 2] = v.z, w[n + 3] = v.w;
    }
  } else if constexpr (BYTES == 8) {
    const uint2 v = fetch<ONCE, uint2>(at);
    w[0] = v.x, w[1] = v.y;
  } else {
    w[0] = BYTES == 4 ? fetch<ONCE, u32>(at) : BYTES == 2 ? fetch<ONCE, u16>(at) : u32(*at);
  }
}

// The bytes of one access to a vector, to which its address must be aligned.
template <class O, int V> constexpr u32 ALIGNMENT = V * O::size < 16 ? V * O::size : 16;

// `load_words` at any element's address. It loads the aligned vectors around that, and shifts their
// bytes. So there must be a whole vector of the same array on either side: see `is_inner`.
template <class O, int V> INLINE void load_shifted(const char* at, u32* w) {
  constexpr int WORDS = V * O::size / 4, MORE = ALIGNMENT<O, V> / 4;
  const u32 shift = u64(at) % ALIGNMENT<O, V>;
  u32 around[WORDS + MORE];
  load_words<O, V>(at - shift, around);
  load_words<O, 4 * MORE / O::size>(at - shift + 4 * WORDS, around + WORDS);
#pragma unroll
  for (int step = 2; step > 0; --step) {  // first by whole words
    const bool moves = 4 * step >= O::size && shift & 4 * step;
#pragma unroll
    for (int n = 0; n < WORDS + MORE; ++n)
      if (n + step < WORDS + MORE) around[n] = moves ? around[n + step] : around[n];
  }
#pragma unroll
  for (int n = 0; n < WORDS; ++n)
    w[n] = O::size < 4 ? __byte_perm(around[n], around[n + 1], 0x3210 + 0x1111 * (shift % 4)) : around[n];
}

// Whether a row of at least three vectors has a whole one on either side of that at `column`.
template <int V, class T> INLINE bool is_inner(T column, T length) {
  return column >= V && column <= length - 2 * V;
}

template <class O, int V> INLINE void load(const char* at, real* lanes) {
  if constexpr (V == 1 && O::width == 2) {
    load<Element<O>, 1>(at, lanes), load<Element<O>, 1>(at + O::size / 2, lanes + 1);
  } else {
    u32 w[(V * O::size + 3) / 4];
    load_words<O, V>(at, w);
#pragma unroll
    for (int j = 0; j < V * O::width; ++j) lanes[j] = widen<O::type>(w, j);
  }
}

template <class O, int V> INLINE void store(char* at, const real* lanes) {
  constexpr int BYTES = V * O::size;
  constexpr bool ONCE = O::access == DENSE;
  u32 w[(BYTES + 3) / 4];
  narrow<O::type, V * O::width>(lanes, w);
  if constexpr (V == 1 && O::width == 2) {
    store<Element<O>, 1>(at, lanes), store<Element<O>, 1>(at + O::size / 2, lanes + 1);
  } else if constexpr (BYTES >= 16) {
#pragma unroll
    for (int n = 0; n < BYTES / 4; n += 4)
      put<ONCE>(at + 4 * n, make_uint4(w[n], w[n + 1], w[n + 2], w[n + 3]));
  } else if constexpr (BYTES == 8) {
    put<ONCE>(at, make_uint2(w[0], w[1]));
  } else if constexpr (BYTES == 4) {
    put<ONCE>(at, w[0]);
  } else if constexpr (BYTES == 2) {
    put<ONCE>(at, u16(w[0]));
  } else {
    *at = w[0];
  }
}
