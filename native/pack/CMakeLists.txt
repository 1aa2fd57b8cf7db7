add_library(dla_pack STATIC cells.cpp fixed_point.cpp pack.cpp scalar.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|x86_64)$")
  target_sources(dla_pack PRIVATE tiling.cpp vector.cpp)
  # The loops are vectors already. The compiler's own attempts only add stalls, by merging the loads of a tile's fields.
  set_property(SOURCE vector.cpp APPEND PROPERTY COMPILE_OPTIONS -fno-tree-vectorize)
endif()
# Only this file, which runs once the processor is known to have them.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set_property(SOURCE vector.cpp APPEND PROPERTY COMPILE_OPTIONS -mavx2 -mf16c)
endif()
