// Chooses the instruction set at run time, so that one wheel runs on any processor of its family.
#include "arithmetic.h"

namespace jaxlayers {

Arithmetic BestArithmeticFor(Dtype dtype) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    return avx512::ArithmeticFor(dtype);
  }
  // The AVX2 loops also use F16C's float16 conversions, which every processor with AVX2 has.
  if (__builtin_cpu_supports("avx2")) return avx2::ArithmeticFor(dtype);
#endif
  return baseline::ArithmeticFor(dtype);
}

}  // namespace jaxlayers
