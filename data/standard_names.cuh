// What a program gets from the C and C++ standard headers under nvcc, and NVRTC lacks.
#pragma once
#include <cuda/std/climits>
#include <cuda/std/cstdint>

#ifndef INFINITY
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#endif
#ifndef NAN
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#endif
#ifndef HUGE_VALF
#define HUGE_VALF INFINITY
#define HUGE_VAL __builtin_bit_cast(double, 0x7ff0000000000000)
#endif
#ifndef FLT_MAX
#define FLT_MAX 3.40282346638528859812e+38F
#define FLT_MIN 1.17549435082228750797e-38F
#define FLT_EPSILON 1.1920928955078125e-7F
#define DBL_MAX 1.79769313486231570815e+308
#define DBL_MIN 2.22507385850720138309e-308
#define DBL_EPSILON 2.22044604925031308085e-16
#endif
#ifndef M_PI
#define M_E 2.71828182845904523536
#define M_LOG2E 1.44269504088896340736
#define M_LOG10E 0.434294481903251827651
#define M_LN2 0.693147180559945309417
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.785398163397448309616
#define M_1_PI 0.318309886183790671538
#define M_2_PI 0.636619772367581343076
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.707106781186547524401
#endif
#ifndef RAND_MAX
#define RAND_MAX 2147483647
#endif

typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef ptrdiff_t ssize_t;

#if GPT2LAB_USES_STD  // these headers take most of a second to compile
#include <cuda/std/cstddef>
#include <cuda/std/limits>
#include <cuda/std/type_traits>
#include <cuda/std/utility>

namespace std {
using namespace cuda::std;
using ::abs, ::acos, ::asin, ::atan, ::atan2, ::cbrt, ::ceil, ::copysign, ::cos, ::cosh, ::erf, ::erfc, ::exp, ::exp2,
    ::expm1, ::fabs, ::floor, ::fma, ::fmax, ::fmin, ::fmod, ::hypot, ::isfinite, ::isinf, ::isnan, ::ldexp, ::log,
    ::log10, ::log1p, ::log2, ::memcpy, ::memset, ::pow, ::printf, ::rint, ::round, ::signbit, ::sin, ::sinh, ::sqrt,
    ::tan, ::tanh, ::trunc;
using ::cosf, ::erff, ::expf, ::fabsf, ::fmaxf, ::fminf, ::logf, ::powf, ::sinf, ::sqrtf, ::tanhf;

template <class _Number>
__device__ constexpr const _Number& min(const _Number& __first, const _Number& __second) {
  return __second < __first ? __second : __first;
}

template <class _Number>
__device__ constexpr const _Number& max(const _Number& __first, const _Number& __second) {
  return __first < __second ? __second : __first;
}

template <class _Number>
__device__ constexpr const _Number& clamp(const _Number& __value, const _Number& __low, const _Number& __high) {
  return __value < __low ? __low : __high < __value ? __high : __value;
}

// It stands in for `std` in `using namespace std;`, which would make calls such as exp(x) ambiguous.
namespace unqualified {
using cuda::std::conditional, cuda::std::conditional_t, cuda::std::enable_if, cuda::std::enable_if_t,
    cuda::std::integral_constant, cuda::std::is_same, cuda::std::is_same_v, cuda::std::make_pair,
    cuda::std::numeric_limits, cuda::std::pair, cuda::std::swap, std::clamp;
}  // namespace unqualified
}  // namespace std
#endif
