// Exposes SegmentSum as an XLA FFI handler, and checks what XLA passes to it.
#include <new>
#include <optional>

#include "segment_sum.h"
#include "xla/ffi/api/ffi.h"

namespace jaxlayers {
namespace {

namespace ffi = xla::ffi;

std::optional<Dtype> RealDtype(ffi::DataType type) {
  switch (type) {
    case ffi::F16: return Dtype::kFloat16;
    case ffi::BF16: return Dtype::kBfloat16;
    case ffi::F32:
    case ffi::C64: return Dtype::kFloat32;
    case ffi::F64:
    case ffi::C128: return Dtype::kFloat64;
    default: return std::nullopt;
  }
}

ffi::Error Handle(ffi::ThreadPool pool, ffi::AnyBuffer data, ffi::AnyBuffer ids,
                  ffi::Result<ffi::AnyBuffer> out) {
  const auto d = data.dimensions(), i = ids.dimensions(), o = out->dimensions();
  if (d.size() != 4 || i.size() != 2 || o.size() != 4 || i[0] != d[0] || i[1] != d[2] ||
      o[0] != d[0] || o[1] != d[1] || o[3] != d[3]) {
    return ffi::Error::InvalidArgument(
        "expected data [batch, outer, count, width], ids [batch, count] and a result "
        "[batch, outer, segments, width]");
  }
  const ffi::DataType type = data.element_type();
  const std::optional<Dtype> dtype = RealDtype(type);
  const bool half = type == ffi::F16 || type == ffi::BF16;
  const bool same = out->element_type() == type;
  if (!dtype || !(same || (half && out->element_type() == ffi::F32)) ||
      (ids.element_type() != ffi::S32 && ids.element_type() != ffi::S64)) {
    return ffi::Error::InvalidArgument(
        "expected floating or complex data, int32 or int64 ids, and a result of the data's dtype "
        "or, for 16-bit data, float32");
  }

  // A complex number is two real columns.
  const int64_t width = d[3] * (type == ffi::C64 || type == ffi::C128 ? 2 : 1);
  const Problem problem{data.untyped_data(),
                        ids.untyped_data(),
                        out->untyped_data(),
                        d[0],
                        d[1],
                        d[2],
                        o[2],
                        width,
                        ids.element_type() == ffi::S64,
                        half && same};
  const auto schedule = [&](std::function<void()> task) { pool.Schedule(std::move(task)); };
  try {
    SegmentSum(problem, BestArithmeticFor(*dtype), {pool.num_threads(), schedule});
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "segment_sum ran out of memory");
  }
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxlayers

extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* JaxlayersSegmentSum(
    XLA_FFI_CallFrame* frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxlayersSegmentSum, jaxlayers::Handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>());
