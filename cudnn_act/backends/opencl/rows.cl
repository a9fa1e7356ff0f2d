// Reductions and rotations along rows. A work-group takes one row at a time, and sweeps over it once
// for each phase. Later sweeps find the row in a cache. phases.py describes the order of addition.
//
// Every work-item holds each statistic, in all its lanes. The group goes through a row in rounds of
// a few segments, and keeps the accumulators of those in local memory.

enum { ACCUMULATORS = 64, SEGMENT = 4 * ACCUMULATORS, ROUND = 4, COLUMNS = ACCUMULATORS / LANES };
#define AT_LEAST_1(n) ((n) + !(n))  // for a divisor, or the length of an array
enum { LONGEST_ROTATED = ROTATED_BYTES / sizeof(scalar) / AT_LEAST_1(ROTATED) };

#if ON_CPU  // a group is one work-item
#define WAIT
#else
#define WAIT barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#endif
#define SHARED(n, count) for (uint n = get_local_id(0); n < (count); n += get_local_size(0))

#define NOTHING_SUM (-(scalar)0)
#define NOTHING_MAX (-(scalar)INFINITY)
#define COMBINE_SUM(a, b) ((a) + (b))
#define COMBINE_MAX(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))

// Functions that take local memory are inlined: PoCL loses the address if it becomes a constant.

// Combine the upper half of up to 64 values with the lower, until one is left.
#define DEFINE_FOLD(KIND)                                                                  \
  INLINE scalar fold_##KIND(local scalar* values, uint count) {                            \
    for (uint apart = ACCUMULATORS / 2; apart; count = min(count, apart), apart /= 2)      \
      for (uint n = apart; n < count; ++n)                                                 \
        values[n - apart] = COMBINE_##KIND(values[n - apart], values[n]);                  \
    return values[0];                                                                      \
  }
DEFINE_FOLD(SUM)
DEFINE_FOLD(MAX)

// A rotated row is kept as it was, and is turned when it is read.
INLINE real turned(local const scalar* row, Span span, uint width, bool in_pairs) {
  union { real all; scalar lane[LANES]; } x = {(real)0};
  ASIDE_LOOP for (int n = 0; n < LANES; ++n) {
    if (n == span.count) break;
    const uint column = span.index + n, apart = in_pairs ? 1 : width / 2;
    const bool is_first = in_pairs ? column % 2 == 0 : column < apart;
    x.lane[n] = is_first ? -row[column + apart] : row[column - apart];
  }
  return x.all;
}

// What a step reads into `in[n]`, and does with `out[n]`.
#define AT(k) ROW(k), WALK(k, 0)
#define KEPT(k) (rotated + k * (LONGEST_ROTATED + LANES))
#define READ_OPERAND(n, k, TYPE) in[n] = load_##TYPE(AT(k), span);
#define READ_STATISTIC(n, k) in[n] = statistics[k];
#define READ_CARRIED(n, k) in[n] = turned(KEPT(k), span, width, IN_PAIRS >> k & 1);
#define WRITE_OPERAND(n, k, TYPE) store_##TYPE(AT(k), span, out[n]);
#define WRITE_STATISTIC(n, k) statistics[k] = out[n];
#define WRITE_ROTATE_HALVES(n, k) VECTOR(vstore)(out[n], 0, KEPT(k) + span.index);
#define WRITE_ROTATE_PAIRS(n, k) WRITE_ROTATE_HALVES(n, k)
#define WRITE_SUM(n, k) REDUCE(n, SUM)
#define WRITE_MAX(n, k) REDUCE(n, MAX)
#define REDUCE(n, KIND) mine##n = lanes_in(span) ? COMBINE_##KIND(mine##n, out[n]) : mine##n;
#define ADD_OPERAND(n, k, TYPE)                                                          \
  global char* total##n = ROW(k) + part * g->totals * sizeof(scalar);                    \
  const real before##n = turn ? load_##TYPE(total##n, WALK(k, 0), span) : (real)0;       \
  store_##TYPE(total##n, WALK(k, 0), span, before##n + out[n]);

#define LOAD_STATISTIC(n, k, TYPE) statistics[n] = (real)load_##TYPE(AT(k), (Span){0, 1}).s0;
#define STORE_STATISTIC(n, k, TYPE) \
  if (!get_local_id(0)) store_##TYPE(AT(k), (Span){0, 1}, statistics[n]);

// The stages of a phase, for its reduction `n` to statistic `k`.
#define START(n, k, KIND) real mine##n = (real)NOTHING_##KIND;
#define HAND_IN(n, k, KIND) VECTOR(vstore)(mine##n, unit, accumulators[n]);
#define FOLD_SEGMENT(n, k, KIND) \
  totals[n][first + segment] = fold_##KIND(accumulators[n] + segment * ACCUMULATORS, ACCUMULATORS);
#define FOLD_ROW(n, k, KIND) fold_##KIND(totals[n], segments);
#define TAKE(n, k, KIND) statistics[k] = (real)totals[n][0];

#define PHASE(EACH_REDUCTION, ...)                                                            \
  for (uint first = 0; first < segments; first += ROUND) {                                    \
    const uint count = min(segments - first, (uint)ROUND);                                    \
    SHARED(unit, count * COLUMNS) {                                                           \
      EACH_REDUCTION(START)                                                                   \
      const uint start = (first + unit / COLUMNS) * (SEGMENT / LANES) + unit % COLUMNS;       \
      ASIDE_LOOP for (uint vector = start; vector < start + 4 * COLUMNS; vector += COLUMNS) { \
        if (vector * LANES >= width) break;                                                   \
        const Span span = span_of(vector, width);                                             \
        __VA_ARGS__                                                                           \
      }                                                                                       \
      EACH_REDUCTION(HAND_IN)                                                                 \
    }                                                                                         \
    WAIT;                                                                                     \
    SHARED(segment, count) { EACH_REDUCTION(FOLD_SEGMENT) }                                   \
    WAIT;                                                                                     \
  }                                                                                           \
  if (!get_local_id(0)) { EACH_REDUCTION(FOLD_ROW) }                                          \
  WAIT;                                                                                       \
  EACH_REDUCTION(TAKE)                                                                        \
  WAIT;

kernel void run(KERNEL_PARAMETERS) {
  local scalar accumulators[AT_LEAST_1(REDUCTIONS)][ROUND * ACCUMULATORS];
  local scalar totals[AT_LEAST_1(REDUCTIONS)][ACCUMULATORS];
  local scalar rotated[AT_LEAST_1(ROTATED * (LONGEST_ROTATED + LANES))];
  real statistics[AT_LEAST_1(STATISTICS)], uniforms[AT_LEAST_1(UNIFORMS)];
  for (int n = 0; n < UNIFORMS; ++n) uniforms[n] = (real)a.uniforms[n];

  const uint width = g->elements, segments = (width + SEGMENT - 1) / SEGMENT;
  const ulong group = get_group_id(0) / g->parts, part = get_group_id(0) % g->parts;
  const ulong turns = a.items ? min(g->share, g->steps - part * g->share) : 0;
  for (ulong turn = 0; turn < turns; ++turn) {
    const ulong row = group * g->steps + part * g->share + turn;
    EACH_STEP
  }
}
