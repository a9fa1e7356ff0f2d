// Results per element, and sums over some axes. The first half of the axes is kept and the second
// half summed; vectors run along the last axis of one of them. Where they run along the kept
// axes and all that is not HELD is dense, they may also run over the end of a row.
//
// A team of threads shares its totals. Each member adds up a fixed share of the terms, and the team
// then adds along a fixed tree, so the result repeats bit for bit. A row of the grid is one part.

struct Geometry {
  i64 kept, summed, per_part, team_bits;
};

// What stays in a thread's registers: its totals, and the inputs that no summed axis changes.
template <int V> struct Registers {
  static constexpr int KEPT = INNER_SUMMED ? 1 : V;  // values of each
  real values[OPERANDS][KEPT];
  real errors[OPERANDS][KEPT];  // if COMPENSATED, what the additions have rounded away

  template <class O> INLINE void get(O, real* lanes) const {
#pragma unroll
    for (int j = 0; j < V; ++j) lanes[j] = values[O::index][j % KEPT];
  }
  template <class O> INLINE void put(O, const real* terms) {
#pragma unroll
    for (int j = 0; j < V; ++j) {
      real& total = values[O::index][j % KEPT];
      const real sum = total + terms[j], taken = sum - total;
      if constexpr (COMPENSATED) errors[O::index][j % KEPT] += (total - (sum - taken)) + (terms[j] - taken);
      total = sum;
    }
  }
};

template <int V, int N, bool> INLINE void kernel(const Arguments<Geometry>& a) {
  constexpr int TOTALS = Registers<V>::KEPT;
  const Geometry& g = a.geometry;

  // Neighbouring threads must touch neighbouring memory: team-mates if the inner axis is summed.
  const int team = 1 << g.team_bits, teams = BLOCK >> g.team_bits;
  const int member = INNER_SUMMED ? threadIdx.x % team : threadIdx.x / teams;
  const int which = INNER_SUMMED ? threadIdx.x / team : threadIdx.x % teams;
  const i64 kept = (i64(blockIdx.x) * teams + which) * TOTALS;

  Cursor base = {};
  base.template seek<0, RANK / 2>(a, kept);
  Registers<V> held = {};

  if (kept < g.kept) {
    Cursor lane = base;
#pragma unroll
    for (int j = 0; j < TOTALS; ++j, lane.template step<RANK / 2 - 1>(a)) {
      for_operands<0, INPUTS>([&](auto o) {
        if constexpr (o.access == HELD) load<decltype(o), 1>(lane.address(a, o), &held.values[o.index][j]);
      });
    }
    const i64 begin = blockIdx.y * g.per_part, stride = team * (V / TOTALS);
    const i64 end = begin + g.per_part < g.summed ? begin + g.per_part : g.summed;
    i64 i = begin + member * (V / TOTALS);
#pragma unroll 1
    for (; i + (N - 1) * stride < end; i += N * stride) {
      Cursor cursors[N];
#pragma unroll
      for (int n = 0; n < N; ++n) {
        cursors[n] = base;
        cursors[n].template seek<RANK / 2, RANK>(a, i + n * stride);
      }
      process<V, N, false>(a, cursors, held);
    }
#pragma unroll 1
    for (; N > 1 && i < end; i += stride) {
      Cursor cursors[1] = {base};
      cursors[0].template seek<RANK / 2, RANK>(a, i);
      process<V, 1, false>(a, cursors, held);
    }
  }

  __shared__ real shared[TOTALS][BLOCK];
  for_operands<INPUTS + OUTPUTS, OPERANDS>([&](auto o) {
    real(&mine)[TOTALS] = held.values[o.index];
#pragma unroll
    for (int j = 0; COMPENSATED && j < TOTALS; ++j) {
      const real error = held.errors[o.index][j];
      if (error == error) mine[j] += error;  // that of an infinite sum is NaN
    }
    for (int half = team / 2; half > 0; half /= 2) {
      if (half <= member && member < 2 * half) {
#pragma unroll
        for (int j = 0; j < TOTALS; ++j) shared[j][threadIdx.x] = mine[j];
      }
      __syncthreads();
      if (member < half) {
        const int partner = threadIdx.x + half * (INNER_SUMMED ? 1 : teams);
#pragma unroll
        for (int j = 0; j < TOTALS; ++j) mine[j] += shared[j][partner];
      }
    }
    __syncthreads();
    if (member == 0 && kept < g.kept)
      store<decltype(o), TOTALS>(base.address(a, o) + blockIdx.y * g.kept * o.size, mine);
  });

  // Outputs that are HELD have one value for each total, and follow from the totals; see `Task`.
  if constexpr (OUTPUTS > 0 && Operand<INPUTS>::access == HELD) {
    if (member > 0 || kept >= g.kept) return;
    real inputs[INPUTS][TOTALS], results[OUTPUTS + SUMS][TOTALS];
    for_operands<0, INPUTS>([&](auto o) {
      constexpr int K = o.index < SUMS ? INPUTS + OUTPUTS + o.index : o.index;
#pragma unroll
      for (int j = 0; j < TOTALS; ++j) inputs[o.index][j] = held.values[K][j];
    });
    Formula formula = {};
    formula.allowed = true;
    evaluate<TOTALS>(a, formula, inputs, results);
    for_operands<INPUTS, INPUTS + OUTPUTS>([&](auto o) {
      store<decltype(o), TOTALS>(base.address(a, o), results[o.index - INPUTS]);
    });
  }
}
