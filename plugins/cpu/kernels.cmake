# The kernels and the threads, without Python. They are compiled once for each instruction set,
# and isas.cpp picks one at run time.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)
set(CPU ${CMAKE_CURRENT_LIST_DIR})

function(add_isa target isa)
  set(files linear attention sample ops begin anchor embed gather norm rope verify report follow
      halt leaves commit stream route experts add gate convolve recur advance)
  list(TRANSFORM files REPLACE ".+" "${CPU}/\\0.cpp")
  add_library(${isa} OBJECT ${files})
  # As one unit, since most of a small file's time goes to the headers.
  set_target_properties(${isa} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_definitions(${isa} PRIVATE ISA=${isa})
  # Contraction would let the compiler round one sum differently in two places.
  target_compile_options(${isa} PRIVATE -O3 -ffp-contract=off -Wall -Wextra -Wno-psabi ${ARGN})
  # GCC otherwise moves all of a tile's products ahead of their sums, and spills them. Its own
  # AVX-512 header sets off the two warnings.
  set(gnu -fno-tree-ter -Wno-maybe-uninitialized -Wno-uninitialized)
  target_compile_options(${isa} PRIVATE "$<$<CXX_COMPILER_ID:GNU>:${gnu}>")
  target_link_libraries(${target} PRIVATE ${isa})
endfunction()

function(add_kernels target)
  target_sources(${target} PRIVATE ${CPU}/isas.cpp ${CPU}/workers.cpp)
  target_link_libraries(${target} PRIVATE Threads::Threads)
  # Portable is first: of an inline library function that all use, the linker keeps the first copy.
  add_isa(${target} portable)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(avx2 -mavx2 -mfma -mf16c)
    add_isa(${target} avx2 ${avx2} -mtune=haswell)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
    add_isa(${target} avx512bw ${avx512} -mtune=skylake-avx512)
    add_isa(${target} avx512 ${avx512} -mavx512vnni -mtune=icelake-server)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_isa(${target} neon -march=armv8.2-a+dotprod)
  endif()
endfunction()
