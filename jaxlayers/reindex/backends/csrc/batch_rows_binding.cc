// The XLA FFI handlers with which `message_sum` reads a batch of rows from a table, or adds a batch
// into a table. They check their arguments, and call the kernels of batch_rows.h.
#include "batch_rows.h"
#include "run_on_pool.h"
#include "xla/ffi/api/ffi.h"

namespace jaxlayers {
namespace {

using Buffer = ffi::AnyBuffer;

// The length of the first axis, or 0 for a scalar.
int64_t Length(const Buffer& table) {
  return table.dimensions().size() ? table.dimensions()[0] : 0;
}

// Returns whether `ids` are int32 or int64, `table` has rows, and `rows` holds one row for each id,
// with the dtype and row size of `table`.
bool IsBatchOf(const Buffer& table, const Buffer& ids, const Buffer& rows) {
  return (ids.element_type() == ffi::S32 || ids.element_type() == ffi::S64) && Length(table) &&
         rows.element_type() == table.element_type() &&
         rows.element_count() == table.element_count() / Length(table) * ids.element_count();
}

ffi::Error Take(ffi::ThreadPool pool, Buffer table, Buffer spare, Buffer ids,
                ffi::Result<Buffer> out) {
  const int64_t bytes = IsBatchOf(table, ids, *out) ? table.size_bytes() / Length(table) : 0;
  if (bytes == 0) {
    return ffi::Error::InvalidArgument(
        "expected a table that is not empty, int32 or int64 ids, and a result with a row for each");
  }
  const TakeProblem problem{static_cast<const char*>(table.untyped_data()),
                            static_cast<const char*>(spare.untyped_data()),
                            static_cast<char*>(out->untyped_data()),
                            int64_t(ids.element_count()),
                            Length(table),
                            int64_t(spare.size_bytes()) / bytes,
                            bytes};
  return Run(pool, [&](Threads threads) {
    ids.element_type() == ffi::S64 ? TakeRows(problem, ids.typed_data<int64_t>(), threads)
                                   : TakeRows(problem, ids.typed_data<int32_t>(), threads);
  });
}

// XLA calls this to run AddRows, which adds rows[i] to totals[ids[i]] for each i. It works in
// place: `out` must alias `totals`.
ffi::Error Add(ffi::ThreadPool pool, Buffer totals, Buffer rows, Buffer ids,
               ffi::Result<Buffer> out) {
  const bool is_float = totals.element_type() == ffi::F32 || totals.element_type() == ffi::F64;
  if (!IsBatchOf(totals, ids, rows) || !is_float || ids.element_count() >= INT32_MAX ||
      out->untyped_data() != totals.untyped_data()) {
    return ffi::Error::InvalidArgument(
        "expected float32 or float64 totals that the result aliases, and fewer than 2**31 rows "
        "like theirs, each with an int32 or int64 id");
  }
  return Run(pool, [&](Threads threads) {
    const auto add = [&](auto zero) {
      using Value = decltype(zero);
      const AddProblem<Value> problem{rows.typed_data<Value>(), totals.typed_data<Value>(),
                                      int32_t(ids.element_count()), Length(totals),
                                      int64_t(totals.element_count()) / Length(totals)};
      ids.element_type() == ffi::S64 ? AddRows(problem, ids.typed_data<int64_t>(), threads)
                                     : AddRows(problem, ids.typed_data<int32_t>(), threads);
    };
    totals.element_type() == ffi::F64 ? add(double{}) : add(float{});
  });
}

auto ThreeArrays() {
  auto with_pool = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>();
  return std::move(with_pool).Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>();
}

}  // namespace
}  // namespace jaxlayers

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxlayers_take_rows, jaxlayers::Take, jaxlayers::ThreeArrays());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxlayers_add_rows, jaxlayers::Add, jaxlayers::ThreeArrays());
#pragma GCC visibility pop
