cmake_minimum_required(VERSION 3.18)
project(draftgraph LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)

set(CPU plugins/cpu)
nanobind_add_module(_native NOMINSIZE ${CPU}/module.cpp ${CPU}/workers.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# The kernels are compiled once for each instruction set; the module picks one when it runs.
function(add_kernels isa)
  set(files ops begin embed linear rope attention sample verify commit stream)
  list(TRANSFORM files REPLACE ".+" "${CPU}/\\0.cpp")
  add_library(${isa} OBJECT ${files})
  target_compile_definitions(${isa} PRIVATE ISA=${isa})
  # Contraction would let the compiler round one sum differently in two places.
  target_compile_options(${isa} PRIVATE -O3 -ffp-contract=off -Wall -Wextra -Wno-psabi ${ARGN})
  # GCC otherwise moves all of a tile's products ahead of their sums, and spills them.
  target_compile_options(${isa} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
  target_link_libraries(_native PRIVATE ${isa})
endfunction()

# Portable comes first: of an inline library function that both use, the linker keeps the first copy.
add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  target_compile_definitions(_native PRIVATE HAVE_AVX2)
endif()

install(TARGETS _native LIBRARY DESTINATION ${CPU})
