// Finding the elements of an operand, and moving them as plain words.

// A walk is an array of axes, innermost first. Each operand has its own, merged as far as its own
// strides allow, so a dense operand has one axis whatever the others look like.
typedef struct {
  ulong size;
  ulong magic;  // ceil(2^(63 + shift) / size), which turns a division into a multiplication
  ulong shift;  // ceil(log2(size))
  long stride;  // in bytes
} Axis;

// An element's byte offset, and how many elements its row holds from there on.
typedef struct {
  long offset, length;
} Run;

// An index runs out at the last axis or before it, so a walk needs no length.
ASIDE Run seek_far(constant Axis* walk, ulong index) {
  Run run = {0, 0};
  for (; index >= walk->size; ++walk) {
    const ulong outer = mul_hi(2 * index, walk->magic) >> walk->shift;
    const long coordinate = index - outer * walk->size;
    if (!run.length) run.length = walk->size - coordinate;
    run.offset += coordinate * walk->stride;
    index = outer;
  }
  run.offset += (long)index * walk->stride;
  return run;
}

INLINE Run seek(constant Axis* walk, ulong index) {
  if (DENSE || index < walk->size) return (Run){(long)index * walk->stride, walk->size - index};
  return seek_far(walk, index);
}

// The elements of one vector. Only the last vector of an index space has fewer than LANES.
typedef struct {
  ulong index;
  int count;
} Span;

INLINE Span span_of(ulong vector, ulong elements) {
  const ulong index = vector * LANES, left = elements - index;
  return (Span){index, left < LANES ? (int)left : LANES};
}

constant scalar LANE_NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

INLINE truth lanes_in(Span span) { return VECTOR(vload)(0, LANE_NUMBERS) < (real)span.count; }

#define PLACE global char* data, constant Axis* walk, Span span

// Runs `statement` for each lane `n` of `span`, with `data + run.offset` at its element.
#define EACH_LANE(statement)                           \
  Run run = {0, 0};                                    \
  ASIDE_LOOP for (int n = 0; n < LANES; ++n) {         \
    if (n == span.count) break;                        \
    if (!run.length) run = seek(walk, span.index + n); \
    statement;                                         \
    run.offset += walk->stride, --run.length;          \
  }

// A vector moves at once if it lies within a row of neighbouring or equal elements. Otherwise its
// lanes move one by one, so that tails and odd strides need no second copy of the formula. The
// packed struct is what vloadn and vstoren mean, but PoCL takes those apart into scalars.
#define DEFINE_ACCESS(T)                                                                    \
  typedef struct __attribute__((packed, aligned(sizeof(T)))) { VECTOR(T) all; } Loose_##T;  \
  typedef union { VECTOR(T) all; T lane[LANES]; } Lanes_##T;                                \
                                                                                            \
  ASIDE VECTOR(T) gather_##T(PLACE) {                                                       \
    Lanes_##T x = {(VECTOR(T))0};                                                           \
    EACH_LANE(x.lane[n] = *(global T*)(data + run.offset))                                  \
    return x.all;                                                                           \
  }                                                                                         \
                                                                                            \
  ASIDE void scatter_##T(PLACE, VECTOR(T) all) {                                            \
    const Lanes_##T x = {all};                                                              \
    EACH_LANE(*(global T*)(data + run.offset) = x.lane[n])                                  \
  }                                                                                         \
                                                                                            \
  INLINE VECTOR(T) read_##T(PLACE) {                                                        \
    const Run run = seek(walk, span.index);                                                 \
    global char* first = data + run.offset;                                                 \
    if (run.length >= LANES) {                                                              \
      if (DENSE || walk->stride == sizeof(T)) return ((global Loose_##T*)first)->all;       \
      if (walk->stride == 0) return (VECTOR(T))*(global T*)first;                           \
    }                                                                                       \
    return gather_##T(data, walk, span);                                                    \
  }                                                                                         \
                                                                                            \
  INLINE void write_##T(PLACE, VECTOR(T) x) {                                               \
    const Run run = seek(walk, span.index);                                                 \
    if (run.length >= LANES && span.count == LANES && (DENSE || walk->stride == sizeof(T))) \
      ((global Loose_##T*)(data + run.offset))->all = x;                                    \
    else                                                                                    \
      scatter_##T(data, walk, span, x);                                                     \
  }

DEFINE_ACCESS(uchar)
DEFINE_ACCESS(ushort)
DEFINE_ACCESS(uint)
DEFINE_ACCESS(ulong)
