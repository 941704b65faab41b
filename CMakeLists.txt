cmake_minimum_required(VERSION 3.18...3.31)
project(psrt LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
nanobind_add_module(_native ${binding_sources})

# The data protocol and the threads that drive it. Neither knows of Python.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS csrc/core/*.cpp csrc/device/*.cpp csrc/io/*.cpp)
add_library(core OBJECT csrc/cpu/dispatch.cpp ${core_sources})
target_compile_options(core PRIVATE -O2 -ffp-contract=off -Wall -Wextra)
target_link_libraries(_native PRIVATE core Threads::Threads ${CMAKE_DL_LIBS})

# One source, built once per instruction set. Without contraction every build gives the same bits.
function(add_kernels level)
  add_library(kernels_${level} OBJECT csrc/cpu/kernels.cpp)
  target_compile_definitions(kernels_${level} PRIVATE PSRT_LEVEL=${level})
  target_compile_options(kernels_${level} PRIVATE -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${level})
endfunction()

# Portable comes first: the linker keeps the first copy of an inline function that both builds emit.
add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_kernels(avx2 -mavx2 -mf16c -mfma)
  target_compile_definitions(core PRIVATE PSRT_HAS_AVX2)
endif()

install(TARGETS _native LIBRARY DESTINATION psrt)
# The GPU kernels ship as source, and are compiled where they run.
install(DIRECTORY csrc/cuda csrc/shared DESTINATION psrt/csrc)
