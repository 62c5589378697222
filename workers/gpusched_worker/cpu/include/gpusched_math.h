// The mathematical functions that CUDA adds to C's.
#pragma once

// Functions, not templates: a user's own overload or template must stay unambiguous.
#define GPUSCHED_MIN_MAX(Result, A, B)                                                    \
    static inline Result min(A a, B b) { return (Result)a < (Result)b || b != b ? a : b; } \
    static inline Result max(A a, B b) { return (Result)a > (Result)b || b != b ? a : b; }
#define GPUSCHED_MIN_MAX_MIXED(Narrow, Wide) \
    GPUSCHED_MIN_MAX(Narrow, Narrow, Narrow) \
    GPUSCHED_MIN_MAX(Wide, Wide, Wide)       \
    GPUSCHED_MIN_MAX(Wide, Narrow, Wide)     \
    GPUSCHED_MIN_MAX(Wide, Wide, Narrow)
GPUSCHED_MIN_MAX_MIXED(int, unsigned)
GPUSCHED_MIN_MAX_MIXED(long, unsigned long)
GPUSCHED_MIN_MAX_MIXED(long long, unsigned long long)
GPUSCHED_MIN_MAX_MIXED(float, double)
static inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
static inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }

#define GPUSCHED_REAL(name, value)                        \
    static inline double name(double x) { return value; } \
    static inline float name(float x) { return name(double(x)); } \
    static inline float name##f(float x) { return name(double(x)); }
#define rsqrt gpusched_rsqrt  // newer C libraries declare some of these themselves
#define rsqrtf gpusched_rsqrtf
#define sinpi gpusched_sinpi
#define sinpif gpusched_sinpif
#define cospi gpusched_cospi
#define cospif gpusched_cospif
GPUSCHED_REAL(gpusched_rsqrt, 1 / sqrt(x))
GPUSCHED_REAL(gpusched_sinpi, x == rint(x) ? 0 : sin(M_PI * remainder(x, 2)))
GPUSCHED_REAL(gpusched_cospi, sinpi(0.5 - fabs(remainder(x, 2))))
GPUSCHED_REAL(rcbrt, 1 / cbrt(x))
GPUSCHED_REAL(normcdf, erfc(-x * M_SQRT1_2) / 2)
static inline void sincos(float x, float* s, float* c) { sincosf(x, s, c); }
static inline void sincospi(double x, double* s, double* c) { *s = sinpi(x), *c = cospi(x); }
static inline void sincospif(float x, float* s, float* c) { *s = sinpi(x), *c = cospi(x); }
static inline double norm3d(double x, double y, double z) { return hypot(hypot(x, y), z); }
static inline float norm3df(float x, float y, float z) { return norm3d(x, y, z); }
static inline float rnorm3df(float x, float y, float z) { return 1 / norm3d(x, y, z); }
static inline float rhypotf(float x, float y) { return 1 / hypotf(x, y); }
static inline float fdividef(float x, float y) { return x / y; }
static inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }

// The fast intrinsics are the exact functions here. glibc has taken their names, hence macros.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf
#define __fdividef fdividef
#define __frsqrt_rn rsqrtf
#define __fsqrt_rn sqrtf
#define __dsqrt_rn sqrt
#define __fmaf_rn fmaf
#define __fma_rn fma

#define GPUSCHED_ARITHMETIC(T, prefix)                            \
    static inline T prefix##add_rn(T a, T b) { return a + b; }    \
    static inline T prefix##sub_rn(T a, T b) { return a - b; }    \
    static inline T prefix##mul_rn(T a, T b) { return a * b; }    \
    static inline T prefix##div_rn(T a, T b) { return a / b; }    \
    static inline T prefix##rcp_rn(T a) { return 1 / a; }
GPUSCHED_ARITHMETIC(float, __f)
GPUSCHED_ARITHMETIC(double, __d)

#define GPUSCHED_ROUNDED(name, To, From, low, high, rounding)           \
    static inline To name(From x) {                                     \
        return x != x ? 0 : x <= low ? low : x >= high ? high : To(rounding(x)); \
    }
#define GPUSCHED_TO_INTEGER(name, ...)            \
    GPUSCHED_ROUNDED(name##_rn, __VA_ARGS__, rint)  \
    GPUSCHED_ROUNDED(name##_rz, __VA_ARGS__, trunc) \
    GPUSCHED_ROUNDED(name##_ru, __VA_ARGS__, ceil)  \
    GPUSCHED_ROUNDED(name##_rd, __VA_ARGS__, floor)
GPUSCHED_TO_INTEGER(__float2int, int, float, INT_MIN, INT_MAX)
GPUSCHED_TO_INTEGER(__float2uint, unsigned, float, 0u, UINT_MAX)
GPUSCHED_TO_INTEGER(__double2int, int, double, INT_MIN, INT_MAX)
static inline float __int2float_rn(int x) { return x; }
static inline float __uint2float_rn(unsigned x) { return x; }
static inline double __int2double_rn(int x) { return x; }
static inline float __double2float_rn(double x) { return x; }

#define GPUSCHED_BIT_CAST(name, To, From) \
    static inline To name(From x) {       \
        To bits;                          \
        memcpy(&bits, &x, sizeof x);      \
        return bits;                      \
    }
GPUSCHED_BIT_CAST(__float_as_int, int, float)
GPUSCHED_BIT_CAST(__float_as_uint, unsigned, float)
GPUSCHED_BIT_CAST(__int_as_float, float, int)
GPUSCHED_BIT_CAST(__uint_as_float, float, unsigned)
GPUSCHED_BIT_CAST(__double_as_longlong, long long, double)
GPUSCHED_BIT_CAST(__longlong_as_double, double, long long)

static inline int __popc(unsigned x) { return __builtin_popcount(x); }
static inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
static inline int __ffs(int x) { return __builtin_ffs(x); }
static inline int __ffsll(long long x) { return __builtin_ffsll(x); }
static inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
static inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
static inline unsigned long long __brevll(unsigned long long x) {
    unsigned long long reversed = 0;
    for (int bit = 0; bit < 64; bit++) reversed = reversed << 1 | (x >> bit & 1);
    return reversed;
}
static inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }
static inline int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
static inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
static inline int __mulhi(int a, int b) { return int64_t(a) * b >> 32; }
static inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
static inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return static_cast<unsigned __int128>(a) * b >> 64;
}
static inline unsigned __sad(int a, int b, unsigned c) { return (a > b ? a - b : b - a) + c; }
static inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return (uint64_t(high) << 32 | low) << shift % 32 >> 32;
}
static inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (uint64_t(high) << 32 | low) >> shift % 32;
}
