// Reductions and rotations along rows. A team of threads loads a row into its registers, and runs
// every step of the schedule on it there. phases.py describes the steps and the order of addition.
//
// A team is the TEAM threads that share a row, and `member` is a thread's index in it. A vector is
// LANES neighbouring elements. SEGMENT_THREADS threads cover the 64 accumulators of a segment with
// their vectors, and each holds up to four vectors of that segment. A team that is not part of one
// warp adds up its segments through shared memory.
//
// With sums over rows, a team takes a `share` of rows in turn, and adds them up in its registers.

struct Geometry {
  Axis parts;                       // the teams that share one group of rows
  i64 teams, rows, share, totals;   // `rows` is those of a group, and `totals` those of all groups
};

constexpr int ACCUMULATORS = 64, SEGMENT_THREADS = ACCUMULATORS / LANES;
constexpr int SEGMENTS = (TEAM + SEGMENT_THREADS - 1) / SEGMENT_THREADS, TEAMS = BLOCK / TEAM;
constexpr bool IN_ONE_WARP = 32 % TEAM == 0;

constexpr int power_of_two(int least) { return least > 1 ? 2 * power_of_two((least + 1) / 2) : 1; }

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

// A vector of an operand as it is stored, which for 16 bits takes half the registers.
// A WIDE one is one access. Any other takes one for each element, and may be cut short.
template <class O, bool WIDE> struct Stored {
  static constexpr int STEP = (O::size + 3) / 4;
  u32 words[WIDE ? (LANES * O::size + 3) / 4 : LANES * STEP];

  // What lies past the end of the row is read from its last columns instead, and is not used.
  INLINE void load(const char* row, u32 column, u32 width) {
    if constexpr (WIDE) {
      load_words<O, LANES>(row + at_most(column, width - LANES) * O::size, words);
    } else {
#pragma unroll
      for (int j = 0; j < LANES; ++j)
        load_words<O, 1>(row + at_most(column + j, width - 1) * O::size, words + j * STEP);
    }
  }
  INLINE real operator[](int j) const {
    return WIDE ? widen<O::type>(words, j) : widen<O::type>(words + j * STEP, 0);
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
  // Which of two shared buffers this row uses. A fast warp may write the next row's totals while a
  // slow one still reads this row's.
  int parity;
  char* rows[OPERANDS];
  Inputs<INPUTS, WIDE> inputs;
  real statistics[STATISTICS + 1], carried[CARRIED + 1][VECTORS][LANES], sums[SUMS + 1][VECTORS][LANES];

  INLINE u32 column(int n) const {
    return member / SEGMENT_THREADS * (4 * ACCUMULATORS) + member % SEGMENT_THREADS * LANES + n * ACCUMULATORS;
  }
  INLINE bool has(int n, int j) const { return column(n) + (WIDE ? 0 : j) < width; }

  template <int K> INLINE auto& vectors() { return static_cast<Inputs<K + 1, WIDE>&>(inputs).vectors; }

  template <int K> INLINE void load_row() {
#pragma unroll
    for (int n = 0; n < VECTORS; ++n) vectors<K>()[n].load(rows[K], column(n), width);
  }

  template <int K> INLINE void store_vector(int n, const real* lanes) {
    using O = Operand<K>;
#pragma unroll
    for (int j = 0; j < (WIDE ? 1 : LANES); ++j)
      if (has(n, j)) store<O, WIDE ? LANES : 1>(rows[K] + (column(n) + j) * O::size, lanes + j);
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
        if constexpr (P::home == SUM || P::home == MAX) {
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
        before.load(rows[K], column(n), width);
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

  template <class S, class... R, class... W> INLINE void run(S step, Places<R...>, Places<W...>) {
    step.allowed = true;
    if constexpr (S::PER_ROW) {
      const real in[] = {statistics[R::number]..., 0};
      real out[sizeof...(W)];
      step(in, a.uniforms, out);
      int k = 0;
      ((statistics[W::number] = out[k++]), ...);
    } else {
      (load_unless_held(R{}), ...);
      real totals[sizeof...(W)][LANES];
#pragma unroll
      for (int n = 0; n < VECTORS; ++n) {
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
      int k = 0;
      (hand_in(W{}, totals[k++]), ...);
      if constexpr (!IN_ONE_WARP && ((W::home == SUM || W::home == MAX) || ...)) {
        __syncthreads();
        (take_total(W{}), ...);
      }
    }
  }

  // Full-size inputs were loaded at the start of the row. Broadcast ones, such as weights, are
  // loaded from a cache in each phase, which saves registers.
  template <class P> INLINE void load_unless_held(P) {
    if constexpr (P::home == OPERAND) {
      if constexpr (Operand<P::number>::access != HELD) load_row<P::number>();
    }
  }

  template <int K> INLINE real* segment_totals() const {
    __shared__ real totals[2][TEAMS][SEGMENTS];
    return totals[parity][threadIdx.x / TEAM];
  }

  template <class P> INLINE void hand_in(P, real (&totals)[LANES]) {
    if constexpr (P::home == SUM || P::home == MAX) {
      const real total = fold_segment<P::home>(totals, member);
      if constexpr (IN_ONE_WARP) statistics[P::number] = fold_threads<P::home, TEAM / 2, SEGMENT_THREADS>(total);
      else if (member % SEGMENT_THREADS == 0) segment_totals<P::number>()[member / SEGMENT_THREADS] = total;
    } else if constexpr (P::home == ROTATE_HALVES) {
      rotate_halves(carried[P::number], exchange());
    }
  }

  INLINE real* exchange() const {
    __shared__ real values[ROTATES_HALVES ? BLOCK * VECTORS * LANES : 1];
    return values;
  }

  // The threads of each segment fold the totals of all.
  template <class P> INLINE void take_total(P) {
    if constexpr (P::home == SUM || P::home == MAX) {
      constexpr Home H = P::home;
      constexpr int ROOM = power_of_two(SEGMENTS), SPAN = ROOM < SEGMENT_THREADS ? ROOM : SEGMENT_THREADS;
      real totals[ROOM / SPAN];
#pragma unroll
      for (int n = 0; n < ROOM / SPAN; ++n) {
        const u32 segment = n * SPAN + member % SPAN;
        totals[n] = segment < SEGMENTS ? segment_totals<P::number>()[segment] : nothing<H>();
      }
      statistics[P::number] = fold_threads<H, SPAN / 2, 1>(fold<H, ROOM / SPAN>(totals));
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
  const Index group = SUMS ? g.parts.divide(own) : 0, part = own - group * Index(g.parts.size);
  const Index first = SUMS ? part * Index(g.share) : part;

  Thread<WIDE> thread = {a, threadIdx.x % TEAM, u32(a.axes[RANK - 1].size)};
  // Without sums there is one turn, or none in the all-zero launch by which `bind` loads the kernel.
#pragma unroll 1
  for (int turn = 0; turn < (SUMS ? g.share : g.share > 0); ++turn) {
    const Index row = at_most<Index>(first + turn, g.rows - 1);
    thread.is_live = team < g.teams && row == first + turn;
    thread.is_first = turn == 0, thread.parity = turn % 2;
    Cursor cursor = {};
    cursor.template seek<0, RANK - 1>(a, group * Index(g.rows) + row);
    for_operands<0, OPERANDS>([&](auto o) {
      thread.rows[o.index] = cursor.address(a, o);
      if constexpr (o.index >= INPUTS + OUTPUTS) thread.rows[o.index] += part * g.totals * o.size;
      if constexpr (o.index < INPUTS && o.access == HELD) thread.template load_row<o.index>();
      if constexpr (o.index < INPUTS && o.access == SPLAT)
        load<decltype(o), 1>(thread.rows[o.index], &thread.statistics[STATISTIC_OF<o.index>]);
    });
    thread.run_steps(Steps{});
    for_operands<INPUTS, INPUTS + OUTPUTS>([&](auto o) {
      if constexpr (o.access == SPLAT) {
        if (thread.is_live && thread.member == 0)
          store<decltype(o), 1>(thread.rows[o.index], &thread.statistics[STATISTIC_OF<o.index>]);
      }
    });
    if (!SUMS) break;
  }
  if (HOLDS_SUMS && team < g.teams) {
    for_operands<INPUTS + OUTPUTS, OPERANDS>([&](auto o) {
#pragma unroll
      for (int n = 0; n < VECTORS; ++n)
        thread.template store_vector<o.index>(n, thread.sums[o.index - INPUTS - OUTPUTS][n]);
    });
  }
}
