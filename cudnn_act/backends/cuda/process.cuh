// Running the formula on vectors of elements, from the loads to the stores.

// If the kernel SHIFTS, load a vector at any alignment. That fails near the ends of its row.
template <class O, int V, class A> INLINE bool load_if_inner(const A& a, const Cursor& here, real* lanes) {
  if constexpr (SHIFTS && O::width == 1 && V > 1 && V * O::size >= 4) {
    if (is_inner<V>(here.coordinate[RANK - 1], Index(a.axes[RANK - 1].size))) {
      u32 words[V * O::size / 4];
      load_shifted<O, V>(here.address(a, O{}), words);
#pragma unroll
      for (int j = 0; j < V; ++j) lanes[j] = widen<O::type>(words, j);
      return true;
    }
  }
  return false;
}

// The inputs that are not dense, for a vector that may run over the end of its row. Either rows are
// at least a vector long, or they are all the same; so there is only one other row to know of.
template <int V, class A> INLINE void load_straddling(const A& a, const Cursor& here, real (*lanes)[WIDEST * V]) {
  constexpr int INNER = RANK - 1;
  const Index length = a.axes[INNER].size, column = here.coordinate[INNER];
  const int left = length - column < V ? length - column : V;  // elements before the next row
  const int period = length < V ? length : V;
  Cursor below = here;
  if (left < V) below.template step<INNER - 1>(a);
  for_operands<0, INPUTS>([&](auto o) {
    using O = decltype(o);
    if constexpr (O::access == SPLAT) {
      real first, second;
      load<O, 1>(here.address(a, o), &first);
      load<O, 1>(below.address(a, o), &second);
#pragma unroll
      for (int j = 0; j < V; ++j) lanes[O::index][j] = j < left ? first : second;
    } else if constexpr (O::access == ROWS) {
      if (load_if_inner<O, V>(a, here, lanes[O::index])) return;
      Index row = here.offset[O::index];
#pragma unroll
      for (int j = 0, restart = left; j < V; ++j) {
        if (j == restart) row = below.offset[O::index] - (column + j) * O::size, restart += period;
        load<O, 1>(a.data[O::index] + (row + j * O::size), &lanes[O::index][j * O::width]);
      }
    }
  });
}

// Run the formula on one vector. Its sums come after its outputs.
template <int V, class A>
INLINE void evaluate(const A& a, Formula& formula, real (*loaded)[WIDEST * V], real (*results)[WIDEST * V]) {
#pragma unroll
  for (int j = 0; j < V; ++j) {
    real in[INPUTS ? WIDEST * INPUTS : 1], out[WIDEST * OUTPUTS + SUMS];
    for_operands<0, INPUTS>([&](auto o) {
      in[o.index] = loaded[o.index][j * o.width];
      if constexpr (o.second > 0) in[o.second] = loaded[o.index][2 * j + 1];
    });
    formula(in, a.uniforms, out);
    for_operands<INPUTS, OPERANDS>([&](auto o) {
      results[o.index - INPUTS][j * o.width] = out[o.index - INPUTS];
      if constexpr (o.second > 0) results[o.index - INPUTS][2 * j + 1] = out[o.second];
    });
  }
}

// Load, compute and store N vectors of V elements. `held.get` and `held.put` stand in for the loads
// and stores of HELD operands, and `held.put` also takes the terms of each sum.
// All loads come before the first store. That keeps them in flight together, and allows in place.
template <int V, int N, bool STRADDLE, class A, class Held>
INLINE void process(const A& a, const Cursor (&cursors)[N], Held&& held) {
  real loaded[N][INPUTS ? INPUTS : 1][WIDEST * V];
#pragma unroll
  for (int n = 0; n < N; ++n) {
    for_operands<0, INPUTS>([&](auto o) {
      real* lanes = loaded[n][o.index];
      if constexpr (o.access == HELD) {
        held.get(o, lanes);
      } else if constexpr (SHIFTS && o.access == ROWS && !STRADDLE) {
        if (load_if_inner<decltype(o), V>(a, cursors[n], lanes)) return;
#pragma unroll
        for (int j = 0; j < V; ++j) load<decltype(o), 1>(cursors[n].address(a, o) + j * o.size, lanes + j * o.width);
      } else if constexpr (o.access == DENSE || (o.access != SPLAT && !STRADDLE)) {
        load<decltype(o), V>(cursors[n].address(a, o), lanes);
      } else if constexpr (!STRADDLE) {
        load<decltype(o), 1>(cursors[n].address(a, o), lanes);
#pragma unroll
        for (int j = 1; j < V; ++j) lanes[j] = lanes[0];
      }
    });
    if constexpr (STRADDLE) load_straddling<V>(a, cursors[n], loaded[n]);
  }
#pragma unroll
  for (int n = 0; n < N; ++n) {
    real results[OUTPUTS + SUMS][WIDEST * V];
    Formula formula = {};
    evaluate<V>(a, formula, loaded[n], results);
    if constexpr (CALLS_LIBRARY) {
      formula.allowed = true;
      if (__builtin_expect(formula.missed, false)) evaluate<V>(a, formula, loaded[n], results);
    }
    for_operands<INPUTS, OPERANDS>([&](auto o) {
      const real* lanes = results[o.index - INPUTS];
      if constexpr (o.access == HELD) held.put(o, lanes);
      else store<decltype(o), V>(cursors[n].address(a, o), lanes);
    });
  }
}
