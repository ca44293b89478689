cmake_minimum_required(VERSION 3.18)
project(jaxlayers LANGUAGES NONE)

# Without a compiler the package still installs, and warns on first use that it runs "xla".
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(WARNING "Found neither GCC nor Clang: jaxlayers will have no native CPU kernel.")
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# -Wno-psabi: wide vectors are passed only between inlined functions.
# -ffp-contract=off: fused multiply-adds would give other bits on processors that have them.
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off)
set(CSRC jaxlayers/reindex/backends/csrc)

add_library(kernel STATIC
  ${CSRC}/dispatch.cc ${CSRC}/gather_dot.cc ${CSRC}/gather_sum.cc ${CSRC}/merge_repeats.cc
  ${CSRC}/softmax.cc ${CSRC}/sort_order.cc ${CSRC}/batch_rows.cc)

# The arithmetic is compiled once for each instruction set, and dispatch.cc picks one at run time.
function(add_instruction_set name)
  add_library(${name} OBJECT ${CSRC}/arithmetic.cc ${CSRC}/comparisons.cc)
  target_compile_definitions(${name} PRIVATE INSTRUCTION_SET=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_sources(kernel PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(baseline)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" IS_X86_64)
if(IS_X86_64)
  add_instruction_set(avx2 -mavx2 -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512vl -mf16c)
endif()

# The library stands beside the package, not in it, so that a checkout cannot shadow it.
add_library(_jaxlayers_cpu MODULE ${CSRC}/binding.cc ${CSRC}/batch_rows_binding.cc)
set_target_properties(_jaxlayers_cpu PROPERTIES PREFIX "")
target_include_directories(_jaxlayers_cpu SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(_jaxlayers_cpu PRIVATE kernel)
install(TARGETS _jaxlayers_cpu LIBRARY DESTINATION .)

add_library(sparse STATIC jaxlayers/sparse/csrc/rows.cc jaxlayers/sparse/csrc/update.cc)
# Loops vectorize, and give the same bits with every instruction set.
target_compile_options(sparse PRIVATE -fopenmp-simd -fno-math-errno -fno-trapping-math -ffp-contract=off)
target_include_directories(sparse PUBLIC jaxlayers/sparse/csrc ${CSRC})
target_sources(_jaxlayers_cpu PRIVATE jaxlayers/sparse/csrc/binding.cc)
target_link_libraries(_jaxlayers_cpu PRIVATE sparse)

option(JAXLAYERS_STRESS "Build the stress test of the kernel" OFF)
if(JAXLAYERS_STRESS)
  find_package(Threads REQUIRED)
  add_executable(stress tests/reindex/stress.cc)
  target_include_directories(stress PRIVATE ${CSRC})
  target_link_libraries(stress PRIVATE kernel Threads::Threads)
  add_executable(batch_rows_stress tests/reindex/batch_rows_stress.cc)
  target_include_directories(batch_rows_stress PRIVATE ${CSRC})
  target_link_libraries(batch_rows_stress PRIVATE kernel Threads::Threads)
  add_executable(sparse_stress tests/sparse/stress.cc)
  target_link_libraries(sparse_stress PRIVATE sparse Threads::Threads)
endif()
