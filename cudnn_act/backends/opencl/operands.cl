// Loading and storing operands. They are numbered inputs first, then outputs, then sums.

// `half` is only pointed at, which every device allows without cl_khr_fp16.
INLINE real load_FLOAT16(PLACE) {
  const VECTOR(ushort) words = read_ushort(data, walk, span);
  return to_real(VECTOR(vload_half)(0, (const half*)&words));
}

INLINE void store_FLOAT16(PLACE, real x) {
  VECTOR(ushort) words;
  PASTE(VECTOR(vstore_half), _rte)(VECTOR(convert_float)(x), 0, (half*)&words);
  write_ushort(data, walk, span, words);
}

INLINE real load_BFLOAT16(PLACE) {
  return to_real(VECTOR(as_float)(VECTOR(convert_uint)(read_ushort(data, walk, span)) << 16));
}

// To nearest even. A NaN is set aside, because its payload could carry into the sign.
INLINE void store_BFLOAT16(PLACE, real x) {
  const VECTOR(float) single = VECTOR(convert_float)(x);
  const VECTOR(uint) b = VECTOR(as_uint)(single), rounded = (b + 0x7fff + (b >> 16 & 1)) >> 16;
  write_ushort(data, walk, span, VECTOR(convert_ushort)(single != single ? 0x7fffu : rounded));
}

INLINE real load_FLOAT32(PLACE) { return to_real(VECTOR(as_float)(read_uint(data, walk, span))); }

INLINE void store_FLOAT32(PLACE, real x) {
  write_uint(data, walk, span, VECTOR(as_uint)(VECTOR(convert_float)(x)));
}

#ifdef cl_khr_fp64
INLINE real load_FLOAT64(PLACE) { return to_real(VECTOR(as_double)(read_ulong(data, walk, span))); }

INLINE void store_FLOAT64(PLACE, real x) {
  write_ulong(data, walk, span, VECTOR(as_ulong)(VECTOR(convert_double)(x)));
}
#endif

// Wider integers are labels, which are only loaded, and then become floats.
#define DEFINE_LABELS(NAME, T)                                                                   \
  INLINE real load_##NAME(PLACE) { return to_real(VECTOR(as_##T)(read_u##T(data, walk, span))); } \
  INLINE real load_U##NAME(PLACE) { return to_real(read_u##T(data, walk, span)); }

DEFINE_LABELS(INT16, short)
DEFINE_LABELS(INT32, int)
DEFINE_LABELS(INT64, long)

INLINE real load_BYTE(PLACE) { return from_bits(convert_bits(read_uchar(data, walk, span))); }

INLINE void store_BYTE(PLACE, real x) {
  write_uchar(data, walk, span, VECTOR(convert_uchar)(to_bits(x) & (bits)0xff));
}

// What changes from call to call, beside the buffers.
typedef struct {
  ulong items;            // work-items with something to do; the last group has more
  long offset[OPERANDS];  // from the start of each buffer, in bytes
  scalar uniforms[UNIFORMS + 1];
} Arguments;

// What the layout fixes. The index space has two parts: lanes run along one, and each element of
// the other is a row. Without sums or reductions there is one row.
typedef struct {
  ulong elements;                                // along the lanes
  ulong lanes_summed, totals, places, parts;     // these two lines are for summing.cl and rows.cl
  ulong steps, share, part_stride, step_stride;
  ulong depth;                                   // axes set aside for each walk
} Geometry;

// After the geometry come each operand's walks: number 0 along the lanes, number 1 over the rows.
#define WALK(k, number) ((constant Axis*)(g + 1) + (2 * k + number) * g->depth)
#define ROW(k) (data##k + a.offset[k] + (SUMS || ROWWISE ? seek(WALK(k, 1), row).offset : 0))

#define BUFFER(k, TYPE) global char* data##k,
#define KERNEL_PARAMETERS \
  EACH_INPUT(BUFFER) EACH_OUTPUT(BUFFER) EACH_SUM(BUFFER) constant Geometry* g, const Arguments a

#define LOAD(k, TYPE) in[k] = load_##TYPE(ROW(k), WALK(k, 0), span);
#define STORE(k, TYPE) store_##TYPE(ROW(k), WALK(k, 0), span, out[k - INPUTS]);

// Declares `out` and runs the formula on `span` of `row`. All loads come before the first store,
// which allows in place.
#define PROCESS                                                                            \
  real in[INPUTS + 1], uniforms[UNIFORMS + 1], out[OUTPUTS + SUMS]; /* none is empty */    \
  _Pragma("unroll") for (int n = 0; n < UNIFORMS; ++n) uniforms[n] = (real)a.uniforms[n];  \
  EACH_INPUT(LOAD)                                                                         \
  formula(in, uniforms, out);                                                              \
  EACH_OUTPUT(STORE)
