// Reductions and rotations along rows. A team of threads loads a row into its registers, and runs
// every step of the schedule on it there. phases.py describes the steps and the order of addition.
//
// A team is the TEAM threads that share a row, and `member` is a thread's index in it. A vector is
// LANES neighbouring elements. SEGMENT_THREADS threads cover the 64 accumulators of a segment with
// their vectors, and each holds up to four vectors of that segment. A team that is not part of one
// warp adds up its segments through shared memory.
//
// If it SWEEPS, a team does not hold its row. Each phase reads the row again, one SPAN at a time.
// That is for rows that are too long to hold. It is also for long rows of odd length, because the
// phase that stores can then move its vectors to where the results are aligned.
//
// If it TAKES_TURNS, a team works on several rows, and prefetches each during the one before. Sums
// over those rows stay in its registers. The teams of a *crew* lie in one block, and add their sums
// together at the end. That gives one part of the partial totals.

struct Geometry {
  Axis sharers;                    // the teams that share one group of rows
  i64 teams, rows, turns, totals;  // `rows` is those of a group, and `totals` those of all groups
  i64 crew_bits;
};

constexpr int ACCUMULATORS = 64, SEGMENT_THREADS = ACCUMULATORS / LANES;
constexpr int SEGMENTS = (TEAM + SEGMENT_THREADS - 1) / SEGMENT_THREADS, TEAMS = BLOCK / TEAM;
constexpr int SPAN = TEAM * VECTORS * LANES, ROW_BLOCK = 4 * ACCUMULATORS * ACCUMULATORS;
constexpr bool IN_ONE_WARP = 32 % TEAM == 0;

constexpr int power_of_two(int least) { return least > 1 ? 2 * power_of_two((least + 1) / 2) : 1; }

// Makes the compiler take a value for a new one. It would otherwise keep all that it has computed
// from the value for later phases or rows, and run out of registers.
INLINE void hide(u32& value) { asm volatile("" : "+r"(value)); }

template <class P> constexpr bool REDUCES = P::home == SUM || P::home == MAX;

template <Home H> INLINE real nothing() { return H == SUM ? real(-0.0) : real(from_bits(0xff800000u)); }

template <Home H> INLINE real combine(real a, real b) {
  if constexpr (H == SUM) return a + b;
  else if constexpr (HAS_NAN_MAXIMUM && sizeof(real) == 4) return at_least(a, b);
  else return a > b || a != a ? a : b;
}

// Fold the values of the threads that are from FAR down to NEAR apart. Each gets the result.
template <Home H, int FAR, int NEAR> INLINE real fold_threads(real value) {
#pragma unroll
  for (int apart = FAR; apart >= NEAR; apart /= 2)
    value = combine<H>(value, __shfl_xor_sync(0xffffffffu, value, apart));
  return value;
}

// Fold the first N of a thread's own values.
template <Home H, int N> INLINE real fold(real* values) {
#pragma unroll
  for (int j = 0; j < N / 2; ++j) values[j] = combine<H>(values[j], values[j + N / 2]);
  if constexpr (N > 2) return fold<H, N / 2>(values);
  else return values[0];
}

// Sum a segment's accumulators, of which each thread has N. The fixed order adds across threads
// before it adds within one. To halve the shuffles, of two threads that are APART apart one takes
// the even accumulators and the other the odd ones. Those two halves are added last.
template <int N, int APART> INLINE real sum_segment(real* values, u32 member) {
  if constexpr (APART == 0) {
    return fold<SUM, N>(values);
  } else if constexpr (N == 1) {
    return fold_threads<SUM, APART, 1>(values[0]);
  } else {
    const bool is_odd = member & APART;
    real kept[N / 2];
#pragma unroll
    for (int j = 0; j < N / 2; ++j) {
      const real even = values[2 * j], odd = values[2 * j + 1];
      kept[j] = (is_odd ? odd : even) + __shfl_xor_sync(0xffffffffu, is_odd ? even : odd, APART);
    }
    return fold_threads<SUM, APART, APART>(sum_segment<N / 2, APART / 2>(kept, member));
  }
}

// A maximum may be taken in any order.
template <Home H> INLINE real fold_segment(real* values, u32 member) {
  constexpr int FAR = (TEAM < SEGMENT_THREADS ? TEAM : SEGMENT_THREADS) / 2;
  if constexpr (H == SUM) return sum_segment<LANES, FAR>(values, member);
  else return fold_threads<H, FAR, 1>(fold<H, LANES>(values));
}

// A vector of an operand as it is stored, which for 16 bits takes half the registers. A WIDE one is
// aligned, and whole. Any other is shifted into place, or in a short row read element by element.
template <class O, bool WIDE> struct Stored {
  static constexpr bool PACKED = WIDE || SEGMENTS > 2;
  static constexpr int STEP = (O::size + 3) / 4;
  u32 words[PACKED ? LANES * O::size / 4 : LANES * STEP];

  // What lies outside the row is read from other columns instead, and is not used.
  INLINE void load(const char* row, u32 column, u32 width) {
    if constexpr (WIDE) {
      load_words<O, LANES>(row + at_most(column, width - LANES) * O::size, words);
    } else if constexpr (PACKED) {
      load_shifted<O, LANES>(row + (is_inner<LANES>(column, width) ? column : LANES) * O::size, words);
    } else {
      load_elements(row, column, width);
    }
  }

  // Follows `load`, which cannot shift the vectors at the ends of a row. This is apart from it so
  // that no branch comes between a thread's loads.
  INLINE void load_end(const char* row, u32 column, u32 width) {
    if (!WIDE && PACKED && !is_inner<LANES>(column, width) && int(column) < int(width))
      load_elements(row, column, width);
  }

  INLINE void load_elements(const char* row, u32 column, u32 width) {
#pragma unroll
    for (int j = 0; j < LANES; ++j) {
      const int bit = PACKED ? j * O::size % 4 * 8 : 0;
      u32* const to = words + (PACKED ? j * O::size / 4 : j * STEP);
      const u32 lower = bit ? *to & (1u << bit) - 1 : 0;
      load_words<O, 1>(row + at_most(column + j, width - 1) * O::size, to);
      *to = *to << bit | lower;
    }
  }

  INLINE real operator[](int j) const {
    return PACKED ? widen<O::type>(words, j) : widen<O::type>(words + j * STEP, 0);
  }
};

// A thread's vectors of the first K inputs.
template <int K, bool WIDE> struct Inputs : Inputs<K - 1, WIDE> {
  Stored<Operand<K - 1>, WIDE> vectors[VECTORS];
};
template <bool WIDE> struct Inputs<0, WIDE> {};

template <bool WIDE> struct Thread {
  const Arguments<Geometry>& a;
  u32 member, width;
  bool is_live, is_first;  // whether its team has a row now, and whether that is its first
  // Which of two shared buffers the next reduction uses. A fast warp may write its totals while a
  // slow one still reads those of the last.
  int parity;
  u32 start;  // the column at which the span starts, which wraps around if that is before the row
  char* rows[OPERANDS];
  Inputs<INPUTS, WIDE> inputs;
  real statistics[STATISTICS + 1], carried[CARRIED + 1][VECTORS][LANES], sums[SUMS + 1][VECTORS][LANES];

  INLINE u32 column(int n) const {
    const u32 segment = start + member / SEGMENT_THREADS * (4 * ACCUMULATORS);
    return segment + member % SEGMENT_THREADS * LANES + n * ACCUMULATORS;
  }
  INLINE bool has(int n, int j) const { return column(n) + (WIDE ? 0 : j) < width; }

  template <int K> INLINE auto& vectors() { return static_cast<Inputs<K + 1, WIDE>&>(inputs).vectors; }

  template <int K> INLINE void load_vectors(int first, int end) {
#pragma unroll
    for (int n = first; n < end; ++n) vectors<K>()[n].load(rows[K], column(n), width);
#pragma unroll
    for (int n = first; n < end; ++n) vectors<K>()[n].load_end(rows[K], column(n), width);
  }

  // Start to bring the thread's vectors of another row, or of another span, into the L2 cache.
  // Unlike a load, that takes no registers.
  template <class O> INLINE void prefetch(O, const char* row, u32 ahead) const {
#pragma unroll
    for (int n = 0; n < VECTORS; ++n) {
      const char* const at = row + at_most(column(n) + ahead, width - 1) * O::size;
      asm("prefetch.L2 [%0];" : : "l"(at));
    }
  }

  template <int K> INLINE void store_vector(int n, const real* lanes) {
    using O = Operand<K>;
    char* const at = rows[K] + int(column(n)) * O::size;
    if (has(n, 0) && (WIDE || (SWEEPS && has(n, LANES - 1) && u64(at) % ALIGNMENT<O, LANES> == 0))) {
      store<O, LANES>(at, lanes);
    } else if constexpr (!WIDE) {
#pragma unroll
      for (int j = 0; j < LANES; ++j)
        if (has(n, j)) store<O, 1>(at + j * O::size, lanes + j);
    }
  }

  template <class P> INLINE real read(P, int n, int j) {
    if constexpr (P::home == OPERAND) return vectors<P::number>()[n][j];
    else if constexpr (P::home == STATISTIC) return statistics[P::number];
    else return carried[P::number][n][j];
  }

  // `totals` are the accumulators of a reduction.
  template <class P> INLINE void write(P, int n, real (&lanes)[LANES], real (&totals)[LANES]) {
    constexpr int K = P::number;
    if constexpr (P::home == OPERAND && K < INPUTS + OUTPUTS) {
      if (is_live) store_vector<K>(n, lanes);
    } else if constexpr (P::home == OPERAND) {
      add_to_sum<K>(n, lanes);
    } else {
#pragma unroll
      for (int j = 0; j < LANES; ++j) {
        if constexpr (REDUCES<P>) {
          if (n == 0) totals[j] = has(n, j) ? lanes[j] : nothing<P::home>();
          else if (has(n, j)) totals[j] = combine<P::home>(totals[j], lanes[j]);
        } else if constexpr (P::home == ROTATE_PAIRS) {
          carried[K][n][j] = j % 2 ? lanes[j - 1] : -lanes[j + 1];
        } else {
          carried[K][n][j] = lanes[j];
        }
      }
    }
  }

  // If the registers do not hold the sums, they are added up where they are stored.
  template <int K> INLINE void add_to_sum(int n, real (&lanes)[LANES]) {
    if (!is_live) return;
    if constexpr (HOLDS_SUMS) {
#pragma unroll
      for (int j = 0; j < LANES; ++j) sums[K - INPUTS - OUTPUTS][n][j] += lanes[j];
    } else {
      if (!is_first) {
        Stored<Operand<K>, WIDE> before;
        before.load(rows[K], column(n), width), before.load_end(rows[K], column(n), width);
#pragma unroll
        for (int j = 0; j < LANES; ++j) lanes[j] += before[j];
      }
      store_vector<K>(n, lanes);
    }
  }

  // Lane 0 of all vectors is stored first, then lane 1. So neighbouring threads use different banks.
  INLINE void rotate_halves(real (&values)[VECTORS][LANES], real* shared) {
    constexpr int PITCH = BLOCK * VECTORS;
    const u32 half = width / 2, first = threadIdx.x / TEAM * (TEAM * VECTORS);
    __syncthreads();
#pragma unroll
    for (int n = 0; n < VECTORS; ++n) {
#pragma unroll
      for (int j = 0; j < LANES; ++j) shared[j * PITCH + first + column(n) / LANES] = values[n][j];
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < VECTORS; ++n) {
#pragma unroll
      for (int j = 0; j < LANES; ++j) {
        const u32 own = column(n) + (WIDE ? 0 : j), other = own < half ? own + half : own - half;
        const real value = shared[(WIDE ? j : other % LANES) * PITCH + first + other / LANES];
        values[n][j] = own < half ? -value : value;
      }
    }
  }

  template <class S, class... R, class... W> INLINE void run(S step, Places<R...> reads, Places<W...> writes) {
    step.allowed = true;
    if constexpr (S::PER_ROW) {
      const real in[] = {statistics[R::number]..., 0};
      real out[sizeof...(W)];
      step(in, a.uniforms, out);
      int k = 0;
      ((statistics[W::number] = out[k++]), ...);
    } else if constexpr (!SWEEPS || HOLDS_SUMS || (SPAN < ROW_BLOCK && (REDUCES<W> && ...))) {
      run_on_span(step, reads, writes);
    } else if constexpr ((REDUCES<W> && ...)) {
      // The spans' totals are a row of their own. Thread n of each warp keeps that of span n.
      real kept[] = {nothing<W::home>()...};
#pragma unroll 1
      for (start = 0; start < width; start += SPAN) {
        run_on_span(step, reads, writes);
        int k = 0;
        if (member % 32 == start / SPAN) ((kept[k++] = statistics[W::number]), ...);
      }
      int k = 0;
      ((statistics[W::number] = fold_threads<W::home, 16, 1>(kept[k++])), ...);
    } else {
      // Sums over rows need each column to stay with one thread.
      constexpr int FIRST[] = {W::number...};
      const u32 lead = WIDE || SUMS ? 0 : u64(rows[FIRST[0]]) / Operand<FIRST[0]>::size % LANES;
#pragma unroll 1
      for (start = -lead; int(start) < int(width); start += SPAN) run_on_span(step, reads, writes);
    }
  }

  template <class S, class... R, class... W> INLINE void run_on_span(S& step, Places<R...>, Places<W...>) {
    real totals[sizeof...(W)][LANES];
    if (!SWEEPS || HOLDS_SUMS || int(column(0)) < int(width)) {
      if constexpr (!HOLDS_SUMS) (load_unless_held(R{}, 0, VECTORS), ...);
#pragma unroll
      for (int n = 0; n < VECTORS; ++n) {
        if constexpr (HOLDS_SUMS) hide(start), (load_unless_held(R{}, n, n + 1), ...);
        real lanes[sizeof...(W)][LANES];
#pragma unroll
        for (int j = 0; j < LANES; ++j) {
          const real in[] = {read(R{}, n, j)..., 0};
          real out[sizeof...(W)];
          step(in, a.uniforms, out);
#pragma unroll
          for (int k = 0; k < sizeof...(W); ++k) lanes[k][j] = out[k];
        }
        int k = 0;
        ((write(W{}, n, lanes[k], totals[k]), ++k), ...);
      }
    } else {  // the last span may be nearly empty
#pragma unroll
      for (int j = 0; j < LANES; ++j) {
        int k = 0;
        ((totals[k++][j] = nothing<W::home>()), ...);
      }
    }
    int k = 0;
    (hand_in(W{}, totals[k++]), ...);
    if constexpr (!IN_ONE_WARP && (REDUCES<W> || ...)) {
      __syncthreads();
      (take_total(W{}), ...);
      parity ^= 1;
    }
  }

  // Full-size inputs were loaded at the start of the row, unless the team sweeps. Broadcast ones,
  // such as weights, are loaded from a cache in each phase, which saves registers.
  template <class P> INLINE void load_unless_held(P, int first, int end) {
    if constexpr (P::home == OPERAND) {
      using O = Operand<P::number>;
      if constexpr (SWEEPS || O::access != HELD) {
        load_vectors<O::index>(first, end);
      } else {
#pragma unroll
        for (int n = first; n < end; ++n) {
#pragma unroll
          for (u32& word : vectors<O::index>()[n].words) hide(word);
        }
      }
      if constexpr (SWEEPS && !HOLDS_SUMS && SPAN == ROW_BLOCK && O::access == HELD) {
        if (int(column(0) + SPAN) < int(width)) prefetch(O{}, rows[O::index], SPAN);
      }
    }
  }

  template <int K> INLINE real* segment_totals() const {
    __shared__ real totals[2][TEAMS][SEGMENTS];
    return totals[parity][threadIdx.x / TEAM];
  }

  template <class P> INLINE void hand_in(P, real (&totals)[LANES]) {
    if constexpr (REDUCES<P>) {
      const real total = fold_segment<P::home>(totals, member);
      if constexpr (IN_ONE_WARP) statistics[P::number] = fold_threads<P::home, TEAM / 2, SEGMENT_THREADS>(total);
      else if (member % SEGMENT_THREADS == 0) segment_totals<P::number>()[member / SEGMENT_THREADS] = total;
    } else if constexpr (P::home == ROTATE_HALVES) {
      rotate_halves(carried[P::number], exchange());
    }
  }

  INLINE real* exchange() const {
    __shared__ real values[BLOCK * LANES * (ROTATES_HALVES ? VECTORS : 1)];
    return values;
  }

  // The threads of each segment fold the totals of all.
  template <class P> INLINE void take_total(P) {
    if constexpr (REDUCES<P>) {
      constexpr Home H = P::home;
      constexpr int ROOM = power_of_two(SEGMENTS), SHARED_BY = ROOM < SEGMENT_THREADS ? ROOM : SEGMENT_THREADS;
      real totals[ROOM / SHARED_BY];
#pragma unroll
      for (int n = 0; n < ROOM / SHARED_BY; ++n) {
        const u32 segment = n * SHARED_BY + member % SHARED_BY;
        totals[n] = segment < SEGMENTS ? segment_totals<P::number>()[segment] : nothing<H>();
      }
      statistics[P::number] = fold_threads<H, SHARED_BY / 2, 1>(fold<H, ROOM / SHARED_BY>(totals));
    }
  }

  // Fold the sums of a crew's teams into those of its first. `place` is this team's among them.
  INLINE void add_across_crew(u32 place, u32 crew) {
    real* const shared = exchange();
#pragma unroll 1
    for (u32 half = crew / 2; half > 0; half /= 2) {
#pragma unroll
      for (int n = 0; n < SUMS * VECTORS; ++n) {
        real(&mine)[LANES] = sums[n / VECTORS][n % VECTORS];
        __syncthreads();
#pragma unroll
        for (int j = 0; j < LANES; ++j) shared[j * BLOCK + threadIdx.x] = mine[j];
        __syncthreads();
#pragma unroll
        for (int j = 0; j < LANES; ++j)
          if (place < half) mine[j] += shared[j * BLOCK + threadIdx.x + half * TEAM];
      }
    }
  }

  template <class... S> INLINE void run_steps(Places<S...>) {
    (run(S{}, typename S::Reads{}, typename S::Writes{}), ...);
  }
};

template <bool WIDE> INLINE void kernel(const Arguments<Geometry>& a) {
  const Geometry& g = a.geometry;
  const i64 team = i64(blockIdx.x) * TEAMS + threadIdx.x / TEAM;
  // A team that is left over repeats the last one's work, because its threads must still shuffle.
  const Index own = team < g.teams ? team : g.teams - 1;
  const Index group = SUMS ? g.sharers.divide(own) : 0, first = own - group * Index(g.sharers.size);
  const Index part = first >> g.crew_bits;
  const auto seek = [&](Index row) {
    Cursor cursor = {};
    cursor.template seek<0, RANK - 1>(a, group * Index(g.rows) + at_most<Index>(row, g.rows - 1));
    return cursor;
  };

  Thread<WIDE> thread = {a, threadIdx.x % TEAM, u32(a.axes[RANK - 1].size)};
  // There is no turn in the all-zero launch by which `bind` loads the kernel.
#pragma unroll 1
  for (int turn = 0; turn < g.turns; ++turn) {
    const Index row = first + turn * Index(g.sharers.size), next = row + Index(g.sharers.size);
    thread.is_live = team < g.teams && row < Index(g.rows);
    if (TEAMS == 1 && TAKES_TURNS && !thread.is_live) break;
    thread.is_first = turn == 0, thread.start = 0;
    if constexpr (HOLDS_SUMS) hide(thread.start);
    const Cursor cursor = seek(row);
    for_operands<0, OPERANDS>([&](auto o) {
      thread.rows[o.index] = cursor.address(a, o);
      if constexpr (o.index >= INPUTS + OUTPUTS) thread.rows[o.index] += part * g.totals * o.size;
      if constexpr (o.index < INPUTS && o.access == HELD && !SWEEPS) thread.template load_vectors<o.index>(0, VECTORS);
      if constexpr (o.index < INPUTS && o.access == SPLAT)
        load<decltype(o), 1>(thread.rows[o.index], &thread.statistics[STATISTIC_OF<o.index>]);
    });
    for_operands<0, TAKES_TURNS ? INPUTS : 0>([&](auto o) {
      if constexpr (o.access == HELD) thread.prefetch(o, seek(next).address(a, o), 0);
    });
    thread.run_steps(Steps{});
    for_operands<INPUTS, INPUTS + OUTPUTS>([&](auto o) {
      if constexpr (o.access == SPLAT) {
        if (thread.is_live && thread.member == 0)
          store<decltype(o), 1>(thread.rows[o.index], &thread.statistics[STATISTIC_OF<o.index>]);
      }
    });
    if (!TAKES_TURNS) break;
  }
  if constexpr (HOLDS_SUMS) {
    const u32 crew = 1 << g.crew_bits, place = u32(team) % crew;
    if constexpr (TEAMS > 1) thread.add_across_crew(place, crew);
    for_operands<INPUTS + OUTPUTS, OPERANDS>([&](auto o) {
#pragma unroll
      for (int n = 0; n < VECTORS; ++n) {
        if (team < g.teams && place == 0)
          thread.template store_vector<o.index>(n, thread.sums[o.index - INPUTS - OUTPUTS][n]);
      }
    });
  }
}
