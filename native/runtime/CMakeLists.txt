add_library(dla_runtime STATIC bound_tensor.cpp task.cpp)
target_link_libraries(dla_runtime PUBLIC dla_resize dla_cudla)
