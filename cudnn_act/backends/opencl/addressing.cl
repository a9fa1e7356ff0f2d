// Finding the elements of an operand, and moving them as plain words.

// A walk is an array of axes, innermost first. Each operand has its own, merged as far as its own
// strides allow, so a dense operand has one axis whatever the others look like.
typedef struct {
  ulong size;
  ulong magic;  // ceil(2^(63 + shift) / size)
  ulong shift;  // ceil(log2(size))
  long stride;  // in bytes
} Axis;

INLINE ulong divide(ulong index, constant Axis* axis) {
  return mul_hi(2 * index, axis->magic) >> axis->shift;
}

// The byte offset of element `index`. Nothing is left of an index past the last axis, so a walk
// needs no length.
static long seek(constant Axis* axis, ulong index) {
  long offset = 0;
  for (; index; ++axis) {
    const ulong outer = divide(index, axis);
    offset += (long)(index - outer * axis->size) * axis->stride;
    index = outer;
  }
  return offset;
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

// Evenly spaced elements: a span from its lane `lane` on, as far as the end of the row.
typedef struct {
  long offset, stride, length;
} Run;

INLINE Run run_at(constant Axis* walk, Span span, int lane, long size) {
  const ulong index = span.index + lane;
  if (DENSE) return (Run){index * size, size, span.count - lane};
  const ulong row = divide(index, walk), column = index - row * walk->size;
  return (Run){(long)column * walk->stride + seek(walk + 1, row), walk->stride, walk->size - column};
}

// Runs `statement` for each `lane` of `span`, with `run.offset` at its element.
#define EACH_LANE(T, statement)                                      \
  _Pragma("unroll 1") for (int lane = 0; lane < span.count; ++lane) { \
    if (!run.length) run = run_at(walk, span, lane, sizeof(T));      \
    statement;                                                       \
    run.offset += run.stride, --run.length;                          \
  }

// A whole vector moves at once where it can. Otherwise its lanes move one by one, so that tails
// and odd strides need no second copy of the formula.
#define DEFINE_ACCESS(T)                                                                  \
  INLINE VECTOR(T) read_##T(global const char* data, constant Axis* walk, Span span) {    \
    Run run = run_at(walk, span, 0, sizeof(T));                                           \
    global const T* first = (global const T*)(data + run.offset);                         \
    if (run.length >= LANES && run.stride == sizeof(T)) return VECTOR(vload)(0, first);   \
    if (run.length >= LANES && run.stride == 0) return (VECTOR(T))*first;                 \
    T lanes[LANES] = {0};                                                                 \
    EACH_LANE(T, lanes[lane] = *(global const T*)(data + run.offset))                     \
    return VECTOR(vload)(0, lanes);                                                       \
  }                                                                                       \
                                                                                          \
  INLINE void write_##T(global char* data, constant Axis* walk, Span span, VECTOR(T) x) { \
    Run run = run_at(walk, span, 0, sizeof(T));                                           \
    if (run.length >= LANES && run.stride == sizeof(T)) {                                 \
      VECTOR(vstore)(x, 0, (global T*)(data + run.offset));                               \
      return;                                                                             \
    }                                                                                     \
    T lanes[LANES];                                                                       \
    VECTOR(vstore)(x, 0, lanes);                                                          \
    EACH_LANE(T, *(global T*)(data + run.offset) = lanes[lane])                           \
  }

DEFINE_ACCESS(uchar)
DEFINE_ACCESS(ushort)
DEFINE_ACCESS(uint)
DEFINE_ACCESS(ulong)
