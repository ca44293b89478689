// Exposes the kernels as XLA FFI handlers, and checks what XLA passes to them. A handler looks only
// at an array's number of elements, not at its shape. An absent operand comes as an empty array.
#include <optional>

#include "kernels.h"
#include "run_on_pool.h"
#include "softmax.h"
#include "xla/ffi/api/ffi.h"

namespace jaxlayers {
namespace {

using Buffer = ffi::AnyBuffer;

std::optional<Dtype> FloatDtype(const Buffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F16: return Dtype::kFloat16;
    case ffi::BF16: return Dtype::kBfloat16;
    case ffi::F32: return Dtype::kFloat32;
    case ffi::F64: return Dtype::kFloat64;
    default: return std::nullopt;
  }
}

ffi::DataType SumType(const Buffer& buffer) {
  return buffer.element_type() == ffi::F64 ? ffi::F64 : ffi::F32;
}

// Returns how many rows of `columns` elements `table` holds. Returns nothing if its size is not a
// whole number of rows, if its dtype is not a float, or if `sums` is not the type in which that
// dtype is added up: F64 for float64, and F32 for every narrower float.
std::optional<int64_t> CountRows(const Buffer& table, ffi::DataType sums, int64_t columns) {
  const int64_t size = table.element_count();
  if (!FloatDtype(table) || SumType(table) != sums || columns <= 0 || size % columns) return {};
  return size / columns;
}

bool Holds(const Buffer& buffer, ffi::DataType type, int64_t count) {
  return buffer.element_type() == type && int64_t(buffer.element_count()) == count;
}

const void* Optional(const Buffer& buffer) {
  return buffer.element_count() ? buffer.untyped_data() : nullptr;
}

// Builds the `Entries` that link rows of the source table x to rows of the target table y. Returns
// nothing if the sizes or dtypes of the buffers do not agree.
std::optional<Entries> ReadEntries(const Buffer& sources, const Buffer& targets,
                                   const Buffer& order, const Buffer& x, const Buffer& y,
                                   int64_t columns) {
  const int64_t rows = CountRows(x, SumType(x), columns).value_or(-1);
  const int64_t segments = CountRows(y, SumType(x), columns).value_or(-1);
  if (rows < 0 || segments < 0) return std::nullopt;
  const int64_t count = Optional(sources) ? sources.element_count() : rows;
  const ffi::DataType type = (Optional(sources) ? sources : targets).element_type();
  for (const Buffer* ids : {&sources, &targets, &order}) {
    if (Optional(*ids) && !Holds(*ids, type, count)) return std::nullopt;
  }
  const bool narrow = type == ffi::S32 && (!Optional(sources) || rows <= INT32_MAX);
  if (type != ffi::S64 && !narrow) return std::nullopt;
  if (!Optional(targets) && (segments == 0 || count == 0 || count % segments)) return std::nullopt;
  return Entries{
      Optional(sources), Optional(targets), Optional(order), type == ffi::S64, count, rows,
      segments};
}

ffi::Error Sum(ffi::ThreadPool pool, Buffer x, Buffer weights, Buffer sources, Buffer targets,
               Buffer order, ffi::Result<Buffer> out, uint32_t heads, int64_t width, int64_t outer,
               bool poison) {
  const auto entries = ReadEntries(sources, targets, order, x, *out, outer * heads * width);
  if (!entries || width < 0 ||
      (Optional(weights) && !Holds(weights, SumType(x), entries->count * heads))) {
    return ffi::Error::InvalidArgument(
        "expected floating tables [outer, rows, heads, width], weights [count, heads] in the type "
        "of the sums, and int32 or int64 indices [count]");
  }
  const SumProblem problem{*entries,
                           x.untyped_data(),
                           Optional(weights),
                           out->untyped_data(),
                           outer,
                           heads,
                           width,
                           *FloatDtype(x),
                           *FloatDtype(*out),
                           poison};
  return Run(pool, [&](Threads threads) { GatherSum(problem, BestArithmeticFor, threads); });
}

ffi::Error Compare(ffi::ThreadPool pool, Buffer x, Buffer sources, Buffer targets, Buffer order,
                   ffi::Result<Buffer> out, uint32_t heads, int64_t width, int64_t outer,
                   bool poison, bool largest) {
  const auto entries = ReadEntries(sources, targets, order, x, *out, outer * heads * width);
  if (!entries || width < 0) {
    return ffi::Error::InvalidArgument(
        "expected floating tables [outer, rows, heads, width] and int32 or int64 indices [count]");
  }
  SumProblem problem{
      *entries,       x.untyped_data(),  nullptr, out->untyped_data(), outer, heads, width,
      *FloatDtype(x), *FloatDtype(*out), poison};
  problem.operation = largest ? Operation::kMax : Operation::kMin;
  return Run(pool, [&](Threads threads) { GatherSum(problem, BestArithmeticFor, threads); });
}

ffi::Error SumTies(ffi::ThreadPool pool, Buffer source_keys, Buffer target_keys, Buffer x,
                   Buffer sources, Buffer targets, Buffer order, ffi::Result<Buffer> out,
                   uint32_t heads, int64_t width, int64_t outer) {
  const auto entries =
      ReadEntries(sources, targets, order, source_keys, *out, outer * heads * width);
  const ffi::DataType sums = SumType(source_keys);
  if (!entries || width < 0 || (Optional(x) && !Holds(x, sums, source_keys.element_count())) ||
      !Holds(target_keys, source_keys.element_type(), out->element_count())) {
    return ffi::Error::InvalidArgument(
        "expected floating keys of one dtype in the shapes of the table and of the result, a table "
        "in the type of the sums, and int32 or int64 indices [count]");
  }
  const SumProblem problem{*entries,
                           Optional(x),
                           nullptr,
                           out->untyped_data(),
                           outer,
                           heads,
                           width,
                           sums == ffi::F64 ? Dtype::kFloat64 : Dtype::kFloat32,
                           *FloatDtype(*out),
                           false,
                           Operation::kSumTies,
                           {source_keys.untyped_data(), target_keys.untyped_data()},
                           *FloatDtype(source_keys)};
  return Run(pool, [&](Threads threads) { GatherSum(problem, BestArithmeticFor, threads); });
}

ffi::Error Dot(ffi::ThreadPool pool, Buffer x, Buffer y, Buffer sources, Buffer targets,
               Buffer order, ffi::Result<Buffer> out, uint32_t heads, int64_t width) {
  const auto entries = ReadEntries(sources, targets, order, x, y, heads * width);
  if (!entries || !Holds(*out, SumType(x), entries->count * heads)) {
    return ffi::Error::InvalidArgument(
        "expected floating tables [rows, heads, width], int32 or int64 indices [count], and a "
        "result [count, heads] in the type of the sums");
  }
  const DotProblem problem{*entries, x.untyped_data(), y.untyped_data(), out->untyped_data(), heads,
                           width,    *FloatDtype(x),   *FloatDtype(y)};
  return Run(pool, [&](Threads threads) { GatherDot(problem, BestArithmeticFor, threads); });
}

ffi::Error Order(ffi::ThreadPool pool, Buffer keys, ffi::Result<Buffer> out, int64_t size) {
  const int64_t count = keys.element_count();
  const bool wide = keys.element_type() == ffi::S64;
  const bool narrow = keys.element_type() == ffi::S32 && std::max(count, size) <= INT32_MAX;
  if (!(wide || narrow) || size < 0 || !Holds(*out, keys.element_type(), count)) {
    return ffi::Error::InvalidArgument("expected int32 or int64 keys, and a result like them");
  }
  return Run(pool, [&](Threads) {
    wide ? SortOrder(keys.typed_data<int64_t>(), count, size, out->typed_data<int64_t>())
         : SortOrder(keys.typed_data<int32_t>(), count, size, out->typed_data<int32_t>());
  });
}

ffi::Error Shares(ffi::ThreadPool pool, Buffer values, Buffer shares, Buffer ids,
                  ffi::Result<Buffer> out, int64_t segments) {
  const int64_t count = ids.element_count(), size = values.element_count();
  if (ids.element_type() != ffi::S32 || count == 0 || size == 0 || size % count || segments < 0 ||
      size / count > kMaxSoftmaxWidth || !Holds(values, ffi::F32, size) ||
      !Holds(*out, ffi::F32, size) || (Optional(shares) && !Holds(shares, ffi::F32, size))) {
    return ffi::Error::InvalidArgument(
        "expected float32 arrays [count, width] of 1 to 64 columns, and int32 ids [count]");
  }
  const SoftmaxProblem problem{
      {nullptr, ids.untyped_data(), nullptr, false, count, count, segments},
      values.typed_data<float>(),
      static_cast<const float*>(Optional(shares)),
      out->typed_data<float>(),
      size / count};
  return Run(pool, [&](Threads threads) { Softmax(problem, BestArithmeticFor, threads); });
}

// XLA calls this to run MergeRepeats, which sums all rows with one id into the first of them and
// zeroes the rest. It works in place: `out` must alias `rows`.
ffi::Error Repeats(ffi::ThreadPool pool, Buffer rows, Buffer ids, ffi::Result<Buffer> out) {
  const int64_t count = ids.element_count(), size = rows.element_count();
  const bool wide = ids.element_type() == ffi::S64;
  const bool narrow = ids.element_type() == ffi::S32 && count <= INT32_MAX;
  if (!(wide || narrow) || count == 0 || size % count ||
      !Holds(rows, SumType(rows), size) || out->untyped_data() != rows.untyped_data()) {
    return ffi::Error::InvalidArgument(
        "expected float32 or float64 rows that the result aliases, and an int32 or int64 id each");
  }
  const auto merge = [&](auto* values) {
    wide ? MergeRepeats(ids.typed_data<int64_t>(), count, size / count, values)
         : MergeRepeats(ids.typed_data<int32_t>(), count, size / count, values);
  };
  return Run(pool, [&](Threads) {
    rows.element_type() == ffi::F64 ? merge(out->typed_data<double>())
                                    : merge(out->typed_data<float>());
  });
}

// Starts an FFI signature whose arguments are the thread pool and kCount arrays.
template <int kCount>
auto WithArrays() {
  if constexpr (kCount == 0) {
    return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>();
  } else {
    return WithArrays<kCount - 1>().template Arg<Buffer>();
  }
}

// Builds an FFI signature with the thread pool, kCount input arrays, one result, and the attributes
// `heads` and `width`, which give the shape of a table's row.
template <int kCount>
auto WithRows() {
  return WithArrays<kCount>()
      .template Ret<Buffer>()
      .template Attr<uint32_t>("heads")
      .template Attr<int64_t>("width");
}

}  // namespace
}  // namespace jaxlayers

#define EXPORT_HANDLER(name, function, binding)                                              \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* name(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name, jaxlayers::function, jaxlayers::binding)

EXPORT_HANDLER(jaxlayers_segment_sum, Sum,
               WithRows<5>().Attr<int64_t>("outer").Attr<bool>("poison"));
EXPORT_HANDLER(jaxlayers_gather_extreme, Compare,
               WithRows<4>().Attr<int64_t>("outer").Attr<bool>("poison").Attr<bool>("largest"));
EXPORT_HANDLER(jaxlayers_sum_ties, SumTies, WithRows<6>().Attr<int64_t>("outer"));
EXPORT_HANDLER(jaxlayers_gather_dot, Dot, WithRows<5>());
EXPORT_HANDLER(jaxlayers_sort_order, Order,
               WithArrays<1>().Ret<xla::ffi::AnyBuffer>().Attr<int64_t>("size"));
EXPORT_HANDLER(jaxlayers_merge_repeats, Repeats, WithArrays<2>().Ret<xla::ffi::AnyBuffer>());
EXPORT_HANDLER(jaxlayers_softmax, Shares,
               WithArrays<3>().Ret<xla::ffi::AnyBuffer>().Attr<int64_t>("segments"));
