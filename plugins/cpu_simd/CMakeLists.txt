cmake_minimum_required(VERSION 3.18)
project(kernel_core_cpu_simd LANGUAGES CXX)

# Another compiler's OpenMP would be a second runtime beside torch's libgomp, and the two would fight for the cores.
string(COMPARE EQUAL "${CMAKE_CXX_COMPILER_ID}" GNU is_gcc)
option(KC_OPENMP "Thread the kernels with OpenMP, where the compiler has it" ${is_gcc})

set(KC_TARGETS "" CACHE STRING "Build only these targets, such as avx2, for a quicker build")

include(kernels.cmake)
if(KC_TARGETS)
  foreach(target IN LISTS KC_TARGETS)
    if(NOT target IN_LIST buildable_targets)
      message(FATAL_ERROR "KC_TARGETS names '${target}'; this machine can build ${buildable_targets}")
    endif()
  endforeach()
  set(buildable_targets ${KC_TARGETS})
endif()
unset(KC_TARGETS CACHE)  # the next build in this folder is whole again

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
file(GLOB runtime_sources CONFIGURE_DEPENDS csrc/runtime/*.cpp)
Python_add_library(_native MODULE WITH_SOABI ${runtime_sources})
# As one file, the runtime parses Python's and the standard library's headers once.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/kernels/*.cpp)
add_kernels(_native ${kernel_sources})

if(KC_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION kernel_core_cpu_simd)
