# The benchmark's floors and peaks. Only the Python package loads them.
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(latentkv_probe MODULE cpu_peak.cpp cpu_read.cpp)
target_link_libraries(latentkv_probe PRIVATE latentkv_options OpenMP::OpenMP_CXX)
# A peak is only a peak when it is optimized, whatever the kind of build.
target_compile_options(latentkv_probe PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O3;-ffp-contract=fast>")

if(LATENTKV_CUDA)
  target_sources(latentkv_probe PRIVATE cuda_read.cu)
  set_target_properties(latentkv_probe PROPERTIES CUDA_ARCHITECTURES "80;90-real") # later cards compile the PTX
  target_link_options(latentkv_probe PRIVATE LINKER:--exclude-libs,ALL) # keeps our CUDA runtime apart from PyTorch's
endif()

if(LATENTKV_HIP)
  target_sources(latentkv_probe PRIVATE hip_launch.cpp)
  target_link_libraries(latentkv_probe PRIVATE latentkv_hip_runtime)
  embed_code_objects(latentkv_probe hip_read.hip)
endif()

if(SKBUILD)
  install(TARGETS latentkv_probe DESTINATION lib)
endif()
