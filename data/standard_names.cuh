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
#define FLT_TRUE_MIN 1.40129846432481707092e-45F
#define FLT_RADIX 2
#define FLT_DIG 6
#define FLT_MANT_DIG 24
#define FLT_MIN_EXP (-125)
#define FLT_MAX_EXP 128
#define DBL_DIG 15
#define DBL_MANT_DIG 53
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
#ifndef SIZE_MAX
#define SIZE_MAX (~size_t(0))
#endif
#ifndef MAXFLOAT
#define MAXFLOAT FLT_MAX
#endif
#ifndef offsetof
#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))
#endif
#ifndef CUDART_VERSION
#define CUDART_VERSION (__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)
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
#include <cuda/std/initializer_list>
#include <cuda/std/limits>
#include <cuda/std/type_traits>
#include <cuda/std/utility>

namespace std {
using namespace cuda::std;
using ::abs, ::acos, ::asin, ::atan, ::atan2, ::cbrt, ::ceil, ::copysign, ::cos, ::cosh, ::erf, ::erfc, ::exp, ::exp2,
    ::expm1, ::fabs, ::floor, ::fma, ::fmax, ::fmin, ::fmod, ::hypot, ::isfinite, ::isinf, ::isnan, ::ldexp, ::log,
    ::log10, ::log1p, ::log2, ::memcpy, ::memset, ::pow, ::printf, ::rint, ::round, ::signbit, ::sin, ::sinh, ::sqrt,
    ::tan, ::tanh, ::trunc;
using ::acosh, ::asinh, ::atanh, ::fdim, ::frexp, ::ilogb, ::labs, ::lgamma, ::llabs, ::llrint, ::llround, ::logb,
    ::lrint, ::lround, ::modf, ::nearbyint, ::nextafter, ::remainder, ::remquo, ::scalbn, ::tgamma;
using ::atan2f, ::atanf, ::ceilf, ::copysignf, ::cosf, ::coshf, ::erfcf, ::erff, ::exp2f, ::expf, ::expm1f, ::fabsf,
    ::floorf, ::fmaf, ::fmaxf, ::fminf, ::fmodf, ::log10f, ::log1pf, ::log2f, ::logf, ::nearbyintf, ::powf, ::rintf,
    ::roundf, ::sinf, ::sinhf, ::sqrtf, ::tanf, ::tanhf, ::truncf;

template <class _Number>
__device__ constexpr const _Number& min(const _Number& __first, const _Number& __second) {
  return __second < __first ? __second : __first;
}

template <class _Number>
__device__ constexpr const _Number& max(const _Number& __first, const _Number& __second) {
  return __first < __second ? __second : __first;
}

template <class _Number>
__device__ constexpr _Number min(initializer_list<_Number> __numbers) {
  _Number __least = *__numbers.begin();
  for (_Number __number : __numbers)
    __least = __number < __least ? __number : __least;
  return __least;
}

template <class _Number>
__device__ constexpr _Number max(initializer_list<_Number> __numbers) {
  _Number __most = *__numbers.begin();
  for (_Number __number : __numbers)
    __most = __most < __number ? __number : __most;
  return __most;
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
