// SIMD loads and stores that convert between each dtype and the type that it is summed in. Each
// dtype has a struct, called a format, with the types `Stored` and `Sum` and the functions Load and
// Store. For example, Bfloat16::Load widens the stored bits 0x3fc0 to the float32 0x3fc00000, which
// is 1.5.
//
// This header is compiled once for each instruction set. Everything in it has internal linkage, and
// it calls nothing from the standard library. Otherwise the linker would keep only one copy of an
// inline function, and might keep the AVX-512 copy for processors that cannot run AVX-512.
#pragma once

#include <cstdint>

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace jaxlayers {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <typename T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * N)));
};
template <typename T, int N>
using Vector = typename VectorOf<T, N>::Type;

// Reads a value of type `To` from memory of any alignment. Only `kBytes` bytes are read, and any
// remaining bytes of the value are zero.
template <typename To, int kBytes = sizeof(To)>
To Read(const void* from) {
  To to{};
  __builtin_memcpy(&to, from, kBytes);
  return to;
}

template <typename To, typename From>
To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return Read<To>(&from);
}

template <typename From>
void Write(void* to, From from) {
  __builtin_memcpy(to, &from, sizeof(From));
}

// Returns the N / 2 lanes of `whole` that start at lane kFirst.
template <typename T, int N, int kFirst>
Vector<T, N / 2> Half(Vector<T, N> whole) {
  return Read<Vector<T, N / 2>>(reinterpret_cast<const char*>(&whole) + kFirst * sizeof(T));
}

template <int N>
Vector<uint32_t, N> ReadWidened(const uint16_t* from) {
  // Widening uint16 to uint32 takes a single instruction, but GCC compiles the generic
  // __builtin_convertvector to several shuffles. So intrinsics are used where they exist.
#ifdef __AVX512F__
  if constexpr (N == 16) {
    return BitCast<Vector<uint32_t, N>>(_mm512_maskz_cvtepu16_epi32(0xffff, Read<__m256i>(from)));
  }
#endif
#ifdef __AVX2__
  if constexpr (N == 8) {
    return BitCast<Vector<uint32_t, N>>(_mm256_cvtepu16_epi32(Read<__m128i>(from)));
  }
  if constexpr (N == 4) {
    return BitCast<Vector<uint32_t, N>>(_mm_cvtepu16_epi32(_mm_set_epi64x(0, Read<int64_t>(from))));
  }
#endif
  return __builtin_convertvector(Read<Vector<uint16_t, N>>(from), Vector<uint32_t, N>);
}

template <int N>
void WriteNarrowed(uint16_t* to, Vector<uint32_t, N> bits) {
  Write(to, __builtin_convertvector(bits, Vector<uint16_t, N>));
}

template <typename T>
struct Native {
  using Stored = T;
  using Sum = T;

  template <int N>
  static Vector<T, N> Load(const T* from) {
    return Read<Vector<T, N>>(from);
  }
  template <int N>
  static void Store(T* to, Vector<T, N> values) {
    Write(to, values);
  }
};

struct Bfloat16 {
  using Stored = uint16_t;
  using Sum = float;

  template <int N>
  static Vector<float, N> Load(const uint16_t* from) {
    return BitCast<Vector<float, N>>(ReadWidened<N>(from) << 16);
  }
  template <int N>
  static void Store(uint16_t* to, Vector<float, N> values) {
    using Bits = Vector<uint32_t, N>;
    const Bits bits = BitCast<Bits>(values);
    const Bits rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    // Rounding the bits of a NaN could give those of 0 or of inf, so a NaN is written explicitly.
    WriteNarrowed<N>(to, (bits & 0x7fffffff) > 0x7f800000 ? Bits{} + 0x7fc0 : rounded);
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Sum = float;

  template <int N>
  static Vector<float, N> Load(const uint16_t* from) {
    using Floats = Vector<float, N>;
#ifdef __AVX512F__
    if constexpr (N == 16) return _mm512_maskz_cvtph_ps(0xffff, Read<__m256i>(from));
#endif
#ifdef __F16C__
    if constexpr (N == 8) return _mm256_cvtph_ps(Read<__m128i>(from));
    if constexpr (N < 8) {
      const __m128 values = _mm_cvtph_ps(_mm_set_epi64x(0, Read<int64_t, 2 * N>(from)));
      return Read<Floats>(&values);
    }
#endif
    using Bits = Vector<uint32_t, N>;
    const Bits half = ReadWidened<N>(from);
    const Bits magnitude = (half & 0x7fff) << 13;
    // The exponent's bias is 112 higher in float32. Multiplying by 2^112 corrects for that, and
    // also turns float16's subnormals into normal floats.
    const Bits finite = BitCast<Bits>(BitCast<Floats>(magnitude) * 0x1p112f);
    const Bits bits = magnitude >= (0x7c00 << 13) ? magnitude | 0x7f800000 : finite;
    return BitCast<Floats>(bits | (half & 0x8000) << 16);
  }

  template <int N>
  static void Store(uint16_t* to, Vector<float, N> values) {
#ifdef __AVX512F__
    if constexpr (N == 16) return Write(to, _mm512_maskz_cvtps_ph(0xffff, values, 0));
#endif
#ifdef __F16C__
    if constexpr (N == 8) return Write(to, _mm256_cvtps_ph(values, 0));
#endif
    using Bits = Vector<uint32_t, N>;
    const Bits bits = BitCast<Bits>(values);
    const Bits magnitude = bits & 0x7fffffff;
    // This rounds a value that is subnormal in float16. Those subnormals are 2^-24 apart, and so
    // are the float32 values from 0.5 to 1. Adding 0.5 therefore does the rounding, and subtracting
    // the bits of 0.5 leaves the bits of the float16.
    const Bits subnormal = BitCast<Bits>(BitCast<Vector<float, N>>(magnitude) + 0.5f) - (126 << 23);
    const Bits normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    Bits half = magnitude < (113 << 23) ? subnormal : normal;
    half = magnitude >= (143 << 23) ? Bits{} + 0x7c00 : half;
    half = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : half;
    WriteNarrowed<N>(to, half | ((bits >> 16) & 0x8000));
  }
};

}  // namespace
}  // namespace jaxlayers
