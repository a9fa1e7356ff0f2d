// The primitives of a formula, and the conversions between storage and arithmetic.
// Needs no header, so a bare NVRTC compiles it. `real`, `bits` and `Index` are declared above.

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
using truth = bool;

#define INLINE __device__ __forceinline__

INLINE u32 to_bits(float x) { return __float_as_uint(x); }
INLINE u64 to_bits(double x) { return __double_as_longlong(x); }
INLINE float from_bits(u32 x) { return __uint_as_float(x); }
INLINE double from_bits(u64 x) { return __longlong_as_double(x); }

// Clamps that let NaN through.
template <class T> INLINE T at_least(T x, T bound) { return x < bound ? bound : x; }
template <class T> INLINE T at_most(T x, T bound) { return x > bound ? bound : x; }
constexpr bool HAS_NAN_MAXIMUM = __CUDA_ARCH__ >= 800;  // for floats, and then from either side
#if __CUDA_ARCH__ >= 800
INLINE float at_least(float x, float bound) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(x), "f"(bound));
  return x;
}
INLINE float at_most(float x, float bound) {
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(x), "f"(bound));
  return x;
}
#endif

// The fast paths of IEEE reciprocal and division, without the range check and the branch to the
// slow path. Formulas keep their operands in range, so these round exactly as a CPU's `/` does.
INLINE float reciprocal(float d) {
  float r;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(d));
  return fma(r, fma(-d, r, 1.0f), r);
}
INLINE float quotient(float n, float d) {
  const float r = reciprocal(d), q = n * r;
  return fma(-r, fma(d, q, -n), q);  // with the signs this way round, -0 stays -0
}
INLINE double reciprocal(double d) { return 1.0 / d; }
INLINE double quotient(double n, double d) { return n / d; }

// Likewise the fast path of the square root.
INLINE float root(float x) {
  float r;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x));
  const float s = x * r;
  return fma(fma(-s, s, x), 0.5f * r, s);
}
INLINE double root(double x) { return sqrt(x); }

// The maths library, for the few arguments that a formula cannot take. A kernel first runs the
// formula without it, and only notes whether it was missed. That keeps calls off the main path.
#define FOR_LIBRARY(F) \
  F(sin) F(cos) F(tan) F(asin) F(acos) F(atan) F(sinh) F(cosh) F(asinh) F(acosh) F(atanh) F(pow)
#define ONE_COPY(name) \
  template <class... T> __device__ __noinline__ real slow_##name(T... x) { return name(x...); }
#define IF_NEEDED(name)                                                                    \
  template <class... T> INLINE real library_##name(truth needed, real otherwise, T... x) { \
    missed |= needed;                                                                      \
    return allowed && needed ? slow_##name(x...) : otherwise;                              \
  }
FOR_LIBRARY(ONE_COPY)
struct Library {
  bool allowed, missed;
  FOR_LIBRARY(IF_NEEDED)
};

// The float8 conversions. Each is given the formula's result, which is dead code where the GPU has
// an instruction. That takes floats, and from a double it would round twice.
template <class R, class B> INLINE B to_float8_e4m3fn(R, B formula) { return formula; }
template <class R, class B> INLINE B to_float8_e5m2(R, B formula) { return formula; }
template <class B, class R> INLINE R from_float8_e4m3fn(B, R formula) { return formula; }
template <class B, class R> INLINE R from_float8_e5m2(B, R formula) { return formula; }

INLINE float from_half(u16 half) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}

#if __CUDA_ARCH__ >= 890
INLINE u32 to_float8_e4m3fn(float x, u32) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
  return pair;
}
INLINE u32 to_float8_e5m2(float x, u32) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
  return pair;
}
INLINE float from_float8_e4m3fn(u32 code, float) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(code)));
  return from_half(pair);
}
#endif
INLINE float from_float8_e5m2(u32 code, float) { return from_half(code << 8); }  // a short float16

// In order of size. The integers are labels, which are only loaded, and then become floats.
enum Type { BYTE, FLOAT16, BFLOAT16, INT16, UINT16, FLOAT32, INT32, UINT32, FLOAT64, INT64, UINT64 };

template <Type T> constexpr int SIZE = T >= FLOAT64 ? 8 : T >= FLOAT32 ? 4 : T >= FLOAT16 ? 2 : 1;

// Element `j` of a vector that is held in 32-bit words.
template <Type T> INLINE real widen(const u32* words, int j) {
  if constexpr (T == FLOAT16) {
    return from_half(words[j / 2] >> j % 2 * 16);
  } else if constexpr (T == BFLOAT16) {
    return from_bits(j % 2 ? words[j / 2] & 0xffff0000u : words[j / 2] << 16);
  } else if constexpr (T == FLOAT32) {
    return from_bits(words[j]);
  } else if constexpr (T == FLOAT64) {
    return from_bits(u64(words[2 * j + 1]) << 32 | words[2 * j]);
  } else if constexpr (T == INT16 || T == UINT16) {
    const u16 label = words[j / 2] >> j % 2 * 16;
    return T == INT16 ? real(short(label)) : real(label);
  } else if constexpr (T == INT32 || T == UINT32) {
    return T == INT32 ? real(int(words[j])) : real(words[j]);
  } else if constexpr (T == INT64 || T == UINT64) {
    const u64 label = u64(words[2 * j + 1]) << 32 | words[2 * j];
    return T == INT64 ? real(i64(label)) : real(label);
  } else {
    return from_bits(bits(words[j / 4] >> j % 4 * 8 & 0xffu));
  }
}

// Two 16-bit elements, rounded to nearest even, in one word.
template <Type T> INLINE u32 narrow_pair(float low, float high) {
  u32 word;
#if __CUDA_ARCH__ >= 800
  if constexpr (T == FLOAT16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
#else
  auto narrow = [](float x) {
    const u32 b = to_bits(x);
    u16 half = x != x ? 0x7fff : (b + 0x7fff + (b >> 16 & 1)) >> 16;
    if constexpr (T == FLOAT16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return u32(half);
  };
  word = narrow(high) << 16 | narrow(low);
#endif
  return word;
}

template <Type T, int V> INLINE void narrow(const real* lanes, u32* words) {
#pragma unroll
  for (int j = 0; j < V; ++j) {
    if constexpr (T == FLOAT64) {
      const u64 b = to_bits(double(lanes[j]));
      words[2 * j] = u32(b), words[2 * j + 1] = u32(b >> 32);
    } else if constexpr (T == FLOAT32) {
      words[j] = to_bits(float(lanes[j]));
    } else if constexpr (T == BYTE) {  // byte j % 4 of the word becomes the lane's lowest
      const u32 lane = to_bits(lanes[j]);
      words[j / 4] = j % 4 ? __byte_perm(words[j / 4], lane, 0x3210 + ((4 - j % 4) << j % 4 * 4)) : lane;
    } else if (j % 2 == 0) {
      words[j / 2] = narrow_pair<T>(lanes[j], lanes[j + 1 < V ? j + 1 : j]);
    }
  }
}

// How an operand lies in memory, along the innermost axis of the index space.
enum Access {
  DENSE,    // element i of the whole index space is at data + i
  ROWS,     // contiguous within a row
  SPLAT,    // one value per row
  STRIDED,  // anything else
  HELD,     // the skeleton holds its values, in registers or in shared memory
};
