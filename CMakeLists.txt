cmake_minimum_required(VERSION 3.22)
project(dla_toolkit LANGUAGES CXX)

option(DLA_WARNINGS_AS_ERRORS "Fail on any compiler warning" OFF)
option(DLA_TEST_DOUBLES "Also build the stand-ins that only tests use" OFF)
set(DLA_SANITIZE "" CACHE STRING "The value of -fsanitize=, such as address,undefined or thread")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Fused multiply-adds would give other bits on aarch64 than on x86 and in NumPy.
add_compile_options(-Wall -Wextra -Wshadow -ffp-contract=off $<$<BOOL:${DLA_WARNINGS_AS_ERRORS}>:-Werror>)
if(DLA_SANITIZE)
  add_compile_options(-fsanitize=${DLA_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${DLA_SANITIZE})
endif()

find_package(Threads REQUIRED)
include_directories(native)

add_subdirectory(native/pack)
add_subdirectory(native/resize)
add_subdirectory(native/cudla)
add_subdirectory(native/runtime)
add_subdirectory(native/virtual)
add_subdirectory(native/online_cores)
add_subdirectory(native/bindings)
if(DLA_TEST_DOUBLES)
  add_subdirectory(native/cuda_double)
endif()

# A wheel carries what it was built from, so that install-remote can build this very copy for another processor.
if(SKBUILD)
  install(DIRECTORY native scripts DESTINATION dla_toolkit/_source USE_SOURCE_PERMISSIONS PATTERN __pycache__ EXCLUDE)
  install(FILES CMakeLists.txt LICENSE README.md pyproject.toml DESTINATION dla_toolkit/_source)
endif()
