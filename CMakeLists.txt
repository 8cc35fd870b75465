cmake_minimum_required(VERSION 3.18)
project(draftgraph LANGUAGES CXX)

include(plugins/cpu/kernels.cmake)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE ${CPU}/module.cpp ${CPU}/pack.cpp)
add_kernels(_native)
install(TARGETS _native LIBRARY DESTINATION plugins/cpu)
