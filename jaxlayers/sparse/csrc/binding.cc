// Exposes the functions of rows.h and update.h as XLA FFI handlers, and checks the arrays that XLA
// passes to them.
#include <algorithm>
#include <limits>
#include <new>
#include <optional>

#include "rows.h"
#include "update.h"
#include "xla/ffi/api/ffi.h"

namespace jaxlayers::sparse {
namespace {

namespace ffi = xla::ffi;
using Ints = ffi::BufferR1<ffi::S32>;
using Any = ffi::AnyBuffer;

Threads ThreadsOf(ffi::ThreadPool& pool) {
  return {pool.num_threads(),
          [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}

template <typename Buffer>
int64_t Length(const Buffer& buffer) {
  return buffer.dimensions()[0];
}

ffi::Error HandleGroup(Ints ids, int64_t rows, ffi::Result<Ints> distinct, ffi::Result<Ints> starts,
                       ffi::Result<Ints> order, ffi::Result<Ints> scratch) {
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max();
  const int64_t count = Length(ids), capacity = Length(*distinct);
  if (rows < 0 || rows > kLimit || count > kLimit || capacity < std::min(count, rows) ||
      Length(*starts) != capacity + 1 || Length(*order) != count || Length(*scratch) != 4 * count) {
    return ffi::Error::InvalidArgument(
        "expected ids [count] and results [capacity], [capacity + 1], [count] and [4 * count]");
  }
  Group(ids.typed_data(), count, rows, capacity, distinct->typed_data(), starts->typed_data(),
        order->typed_data(), static_cast<uint64_t*>(scratch->untyped_data()));
  return ffi::Error::Success();
}

// Wraps the arrays as `Runs` (runs.h), a gradient whose row r is the sum of weights[e] *
// values[sources[e]] for starts[r] <= e < starts[r + 1]. Returns nullopt unless the shapes are
// starts [runs + 1], sources [count], weights [count or 0, heads] and values [rows, heads, width].
template <typename T>
std::optional<Runs<T>> RunsOf(const Ints& starts, const Ints& sources, const Any& weights,
                              const Any& values) {
  const ffi::DataType type = sizeof(T) == 4 ? ffi::F32 : ffi::F64;
  const auto w = weights.dimensions(), v = values.dimensions();
  if (w.size() != 2 || v.size() != 3 || (w[0] && w[0] != Length(sources)) || w[1] != v[1] ||
      Length(starts) == 0 || weights.element_type() != type || values.element_type() != type) {
    return std::nullopt;
  }
  const T* factors = w[0] ? static_cast<const T*>(weights.untyped_data()) : nullptr;
  const T* rows = static_cast<const T*>(values.untyped_data());
  return Runs<T>{starts.typed_data(),
                 sources.typed_data(),
                 factors,
                 rows,
                 Length(starts) - 1,
                 Length(sources),
                 v[0],
                 v[1],
                 v[2]};
}

ffi::Error HandleSumRuns(ffi::ThreadPool pool, Ints starts, Ints sources, Any weights, Any values,
                         ffi::Result<Any> out) {
  const auto sum = [&](auto* to) {
    const auto runs = RunsOf<std::remove_pointer_t<decltype(to)>>(starts, sources, weights, values);
    if (!runs || out->element_type() != values.element_type() ||
        out->element_count() != size_t(runs->runs * runs->heads * runs->width)) {
      return ffi::Error::InvalidArgument("expected runs of float32 or float64, and a row for each");
    }
    SumRuns(*runs, to, ThreadsOf(pool));
    return ffi::Error::Success();
  };
  return values.element_type() == ffi::F32 ? sum(static_cast<float*>(out->untyped_data()))
                                           : sum(static_cast<double*>(out->untyped_data()));
}

// Runs an optimizer's bytecode, `code`, on the rows `ids` of `arrays`, which are the optimizer's
// state and perhaps the table. The first result gets the rows of the update, and is empty if they
// are not wanted. Each further result shares its buffer with one of the `arrays` that the bytecode
// overwrites, so the handler writes through `arrays` and ignores those results.
ffi::Error HandleUpdate(ffi::ThreadPool pool, Ints ids, Ints starts, Ints sources, Any weights,
                        Any values, ffi::BufferR1<ffi::F32> scalars, ffi::RemainingArgs arrays,
                        ffi::Span<const int32_t> code, int64_t rows,
                        ffi::Result<ffi::Buffer<ffi::F32>> updates, ffi::RemainingRets) {
  const ffi::Error invalid = ffi::Error::InvalidArgument(
      "expected float32 runs with an id each, arrays as wide as those or one wide, and their code");
  const auto runs = RunsOf<float>(starts, sources, weights, values);
  if (!runs || runs->runs != Length(ids) || code.size() % 6) return invalid;
  const size_t width = runs->heads * runs->width, emitted = updates->element_count();
  if (emitted && emitted != runs->runs * width) return invalid;
  Update update{{},
                {scalars.typed_data(), scalars.typed_data() + Length(scalars)},
                {},
                *runs,
                ids.typed_data(),
                rows,
                emitted ? updates->typed_data() : nullptr};
  for (size_t i = 0; i < code.size(); i += 6) {
    update.program.push_back(
        {code[i], code[i + 1], code[i + 2], code[i + 3], code[i + 4], code[i + 5]});
  }
  for (size_t i = 0; i < arrays.size(); ++i) {
    const auto array = arrays.get<ffi::Buffer<ffi::F32>>(i);
    if (!array.has_value()) return invalid;
    const bool wide = array->element_count() == rows * width;
    if (!wide && array->element_count() != size_t(rows)) return invalid;
    update.arrays.push_back({array->typed_data(), wide});
  }
  try {
    return Run(update, ThreadsOf(pool)) ? ffi::Error::Success() : invalid;
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "a lazy update ran out of memory");
  }
}

bool AreRowsOf(const Any& rows, const Any& table, const Ints& ids) {
  const auto r = rows.dimensions(), t = table.dimensions();
  return rows.element_type() == table.element_type() && t.size() && r.size() == t.size() &&
         r[0] == Length(ids) && std::equal(r.begin() + 1, r.end(), t.begin() + 1);
}

Rows RowsOf(const Any& rows, const Any& table, const Ints& ids) {
  const int64_t count = Length(ids), bytes = rows.size_bytes();
  return {ids.typed_data(), count, Length(table), count ? bytes / count : 0};
}

ffi::Error HandleTake(ffi::ThreadPool pool, Any table, Ints ids, ffi::Result<Any> out) {
  if (!AreRowsOf(*out, table, ids)) {
    return ffi::Error::InvalidArgument("expected a result with a row of the table for each id");
  }
  Take(RowsOf(*out, table, ids), static_cast<const char*>(table.untyped_data()),
       static_cast<char*>(out->untyped_data()), ThreadsOf(pool));
  return ffi::Error::Success();
}

ffi::Error HandlePut(ffi::ThreadPool pool, Any table, Ints ids, Any rows, ffi::Result<Any> out) {
  if (!AreRowsOf(rows, table, ids) || out->untyped_data() != table.untyped_data()) {
    return ffi::Error::InvalidArgument(
        "expected a row of the table for each id, and a result that aliases the table");
  }
  Put(RowsOf(rows, table, ids), static_cast<const char*>(rows.untyped_data()),
      static_cast<char*>(out->untyped_data()), ThreadsOf(pool));
  return ffi::Error::Success();
}

auto WithPool() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

}  // namespace

#define JAXLAYERS_EXPORT(name, handler, binding)                                             \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* name(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name, handler, binding)

JAXLAYERS_EXPORT(jaxlayers_sparse_group, HandleGroup,
                 ffi::Ffi::Bind()
                     .Arg<Ints>()
                     .Attr<int64_t>("rows")
                     .Ret<Ints>()
                     .Ret<Ints>()
                     .Ret<Ints>()
                     .Ret<Ints>());
JAXLAYERS_EXPORT(jaxlayers_sparse_sum_runs, HandleSumRuns,
                 WithPool().Arg<Ints>().Arg<Ints>().Arg<Any>().Arg<Any>().Ret<Any>());
JAXLAYERS_EXPORT(jaxlayers_sparse_update, HandleUpdate,
                 WithPool()
                     .Arg<Ints>()
                     .Arg<Ints>()
                     .Arg<Ints>()
                     .Arg<Any>()
                     .Arg<Any>()
                     .Arg<ffi::BufferR1<ffi::F32>>()
                     .RemainingArgs()
                     .Attr<ffi::Span<const int32_t>>("code")
                     .Attr<int64_t>("rows")
                     .Ret<ffi::Buffer<ffi::F32>>()
                     .RemainingRets());
JAXLAYERS_EXPORT(jaxlayers_sparse_take, HandleTake, WithPool().Arg<Any>().Arg<Ints>().Ret<Any>());
JAXLAYERS_EXPORT(jaxlayers_sparse_put, HandlePut,
                 WithPool().Arg<Any>().Arg<Ints>().Arg<Any>().Ret<Any>());

}  // namespace jaxlayers::sparse
