// As much of CUDA C++ as the generated kernels use, for a host compiler.
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static

static struct { unsigned x, y; } threadIdx, blockIdx, gridDim;
static const char* complaint;

template <class To, class From> static To pun(From x) {
  To y;
  __builtin_memcpy(&y, &x, sizeof y);
  return y;
}
static unsigned __float_as_uint(float x) { return pun<unsigned>(x); }
static float __uint_as_float(unsigned x) { return pun<float>(x); }
static long long __double_as_longlong(double x) { return pun<long long>(x); }
static double __longlong_as_double(long long x) { return pun<double>(x); }
static unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}

static unsigned __byte_perm(unsigned a, unsigned b, unsigned choice) {
  unsigned r = 0;
  for (int n = 0; n < 4; ++n) r |= ((a | 1ull * b << 32) >> (choice >> 4 * n & 7) * 8 & 255) << 8 * n;
  return r;
}

#define MATHS(name)                                                        \
  template <class... T> static float name(float x, T... more) {            \
    return __builtin_##name##f(x, more...);                                \
  }                                                                        \
  template <class... T> static double name(double x, T... more) {          \
    return __builtin_##name(x, more...);                                   \
  }
MATHS(fma) MATHS(fabs) MATHS(sqrt) MATHS(floor) MATHS(ceil) MATHS(rint) MATHS(pow)
MATHS(sin) MATHS(cos) MATHS(tan) MATHS(asin) MATHS(acos) MATHS(atan)
MATHS(sinh) MATHS(cosh) MATHS(asinh) MATHS(acosh) MATHS(atanh)

// A GPU faults on a vector access that is not aligned to its size. These check each copy.
static void check(const void* at, unsigned long size) {
  asm("" : "+r"(at));  // or the compiler would take the type's alignment on trust
  if ((unsigned long)at % size) complaint = "misaligned vector access";
}
extern "C" { long vector_stores; }  // to global memory, which is where `operator=` is used
__attribute__((noinline)) static void copy(void* to, const void* from, unsigned long size) {
  check(to, size), check(from, size);
  __builtin_memcpy(to, from, size);
}
#define VECTOR(name, bytes, ...)                                               \
  struct alignas(bytes) name {                                                 \
    unsigned __VA_ARGS__;                                                      \
    template <class... T> name(unsigned x, T... rest) {                        \
      const unsigned words[] = {x, rest...};                                   \
      __builtin_memcpy(this, words, bytes);                                    \
    }                                                                          \
    name(const name& from) { copy(this, &from, bytes); }                       \
    void operator=(const name& from) { copy(this, &from, bytes), ++vector_stores; } \
  };
VECTOR(uint2, 8, x, y)
VECTOR(uint4, 16, x, y, z, w)
#define make_uint2 uint2
#define make_uint4 uint4
template <class T> static T __ldcs(const T* at) { return *at; }
template <class T> static void __stcs(T* at, const T& value) { *at = value; }

namespace ptx {
static float flush(float x) { return __builtin_fabsf(x) < 0x1p-126f ? 0 * x : x; }
static void rcp_approx_ftz_f32(float& r, float d) { r = flush(1 / flush(d)); }
static void rsqrt_approx_ftz_f32(float& r, float x) { r = 1 / __builtin_sqrt(flush(x)); }
// A GPU ignores a bad address here. Reading it shows whether it is in its array.
static void prefetch_L2(const volatile char* at) { *at; }
// On a GPU, -0 is less than +0 for these two.
static bool less(float a, float b) { return a < b || (a == b && pun<int>(a) < pun<int>(b)); }
static void max_NaN_f32(float& r, float a, float b) { r = a != a || b != b ? a + b : less(a, b) ? b : a; }
static void min_NaN_f32(float& r, float a, float b) { r = a != a || b != b ? a + b : less(a, b) ? a : b; }

// Conversions by arithmetic, so that they share no bit trick with the code under test.
static void cvt_f32_f16(float& r, unsigned short h) {
  const int exponent = h >> 10 & 31, fraction = h & 1023;
  r = exponent == 31 ? (fraction ? __builtin_nanf("") : __builtin_inff())
                     : __builtin_ldexpf(exponent ? fraction + 1024 : fraction, exponent + !exponent - 25);
  if (h >> 15) r = -r;
}
static unsigned encode(float x, int mantissa, int bias) {
  if (x != x) return 0x7fff;
  const unsigned infinity = (2 * bias + 1) << mantissa, sign = pun<unsigned>(x) >> 31 << 15;
  if (x == 0) return sign;
  if (x - x != 0) return sign | infinity;
  const int own = __builtin_ilogbf(x), exponent = own < 1 - bias ? 1 - bias : own;
  const unsigned steps = __builtin_rint(__builtin_ldexp(__builtin_fabsf(x), mantissa - exponent));
  const unsigned size = ((exponent + bias - 1) << mantissa) + steps;
  return sign | (size < infinity ? size : infinity);
}
static void cvt_rn_f16_f32(unsigned short& r, float x) { r = encode(x, 10, 15); }
static void cvt_rn_f16x2_f32(unsigned& r, float a, float b) { r = encode(a, 10, 15) << 16 | encode(b, 10, 15); }
static void cvt_rn_bf16x2_f32(unsigned& r, float a, float b) { r = encode(a, 7, 127) << 16 | encode(b, 7, 127); }
static unsigned saturated(float x, int mantissa, int bias, unsigned largest) {
  if (x != x) return 0x7f;
  const unsigned size = encode(x, mantissa, bias) & 0x7fff, sign = pun<unsigned>(x) >> 31 << 7;
  // e4m3 has numbers where the others have infinity, so those are encoded as their halves.
  const unsigned code = size >> mantissa > bias ? (encode(x / 2, mantissa, bias) & 0x7fff) + (1 << mantissa) : size;
  return sign | (code < largest ? code : largest);
}
static void cvt_rn_satfinite_e4m3x2_f32(unsigned short& r, float a, float b) {
  r = saturated(a, 3, 7, 0x7e) << 8 | saturated(b, 3, 7, 0x7e);
}
static void cvt_rn_satfinite_e5m2x2_f32(unsigned short& r, float a, float b) {
  r = saturated(a, 2, 15, 0x7b) << 8 | saturated(b, 2, 15, 0x7b);
}
static void cvt_rn_f16x2_e4m3x2(unsigned& r, unsigned short pair) {
  auto half = [](int code) {
    const int exponent = code >> 3 & 15, fraction = code & 7;
    const float size = __builtin_ldexpf(exponent ? fraction + 8 : fraction, exponent + !exponent - 10);
    return encode((code & 0x7f) == 0x7f ? __builtin_nanf("") : code & 0x80 ? -size : size, 10, 15);
  };
  r = half(pair >> 8) << 16 | half(pair & 255);
}
}  // namespace ptx

// Threads run one after another. Where they wait for each other, each is a coroutine. A warp runs
// until all of it is at a barrier before the next starts, so a shuffle orders nothing between warps.
// A race shows in only one of the two orders, so neighbouring blocks take opposite ones.
enum State { FRESH, AT_SHUFFLE, AT_BARRIER, DONE };
static struct Thread {
  State state;
  void* resume[5];
  unsigned shuffles;
  unsigned long long offered[2];  // by the parity of `shuffles`, as a partner may be one ahead
  char stack[1 << 16];
} threads[1024];
static void* scheduler[5];
static void (*body)();

// These jumps make no system call, unlike swapcontext.
__attribute__((noinline)) static void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) static void wait(State state) {
  threads[threadIdx.x].state = state;
  if (!__builtin_setjmp(threads[threadIdx.x].resume)) jump(scheduler);
}
__attribute__((noinline)) static void advance(Thread& thread) {
  if (__builtin_setjmp(scheduler)) return;
  if (thread.state != FRESH) jump(thread.resume);
  static ucontext_t start;
  if (!start.uc_stack.ss_sp) getcontext(&start);
  start.uc_stack = {thread.stack, 0, sizeof thread.stack};
  makecontext(&start, [] { body(), wait(DONE); }, 0);
  setcontext(&start);
}

static void __syncthreads() { wait(AT_BARRIER); }

template <class T> static T __shfl_xor_sync(unsigned mask, T value, int apart) {
  if (mask != ~0u || apart >= 32) complaint = "a shuffle that is not among one whole warp";
  const unsigned turn = threads[threadIdx.x].shuffles++ % 2;
  __builtin_memcpy(&threads[threadIdx.x].offered[turn], &value, sizeof value);
  wait(AT_SHUFFLE);
  __builtin_memcpy(&value, &threads[threadIdx.x ^ apart].offered[turn], sizeof value);
  return value;
}

static State run_warp(unsigned first, bool descending) {
  do {
    for (unsigned turn = 0; turn < 32; ++turn)
      advance(threads[threadIdx.x = first + (descending ? 31 - turn : turn)]);
    for (unsigned lane = 1; lane < 32; ++lane) {
      if (threads[first + lane].state == threads[first].state) continue;
      complaint = "a barrier or a shuffle that some threads never reach";
      return DONE;
    }
  } while (threads[first].state == AT_SHUFFLE);
  return threads[first].state;
}

static void run_block(unsigned size, bool waits, bool descending) {
  for (unsigned turn = 0; turn < size; ++turn) {
    threadIdx.x = descending ? size - 1 - turn : turn;
    if (waits) threads[threadIdx.x].state = FRESH, threads[threadIdx.x].shuffles = 0;
    else body();
  }
  while (waits) {
    unsigned waiting = 0;
    for (unsigned turn = 0; turn < size; turn += 32)
      waiting += 32 * (run_warp(descending ? size - 32 - turn : turn, descending) == AT_BARRIER);
    if (waiting && waiting != size) complaint = "a barrier that some threads never reach";
    waits = waiting == size;
  }
}

#define SIMULATE(name, waits)                                                               \
  extern "C" const char* simulate_##name(const void* bytes, int columns, int rows, int size,  \
                                         int descending, int first) {                       \
    static Arguments<Geometry> arguments;                                                   \
    __builtin_memcpy(&arguments, bytes, sizeof arguments);                                  \
    body = [] { name(arguments); };                                                         \
    complaint = size == BLOCK ? nullptr : "wrong block size";                               \
    gridDim = {unsigned(columns), unsigned(rows)};                                          \
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)                              \
      for (blockIdx.x = first; blockIdx.x < gridDim.x; ++blockIdx.x)                        \
        run_block(size, waits, (blockIdx.x + blockIdx.y + descending) % 2);                 \
    return complaint;                                                                       \
  }
