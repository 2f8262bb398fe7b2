# Compiles each kernel of vllm_sm70/tiles.py into an sm_70 cubin and its PTX. setup.py runs this.
cmake_minimum_required(VERSION 3.25)
project(vllm_sm70 LANGUAGES NONE)

find_package(Python REQUIRED COMPONENTS Interpreter)

set(nvrtc "${Python_EXECUTABLE}" -m build_support.nvrtc)
set(table "${PROJECT_SOURCE_DIR}/vllm_sm70/tiles.py")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${table}")
execute_process(
  COMMAND ${nvrtc}
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  OUTPUT_VARIABLE kernels
  COMMAND_ERROR_IS_FATAL ANY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cu csrc/*.cuh)
foreach(kernel IN LISTS kernels)
  set(outputs "${PROJECT_BINARY_DIR}/${kernel}.cubin" "${PROJECT_BINARY_DIR}/${kernel}.ptx")
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND ${nvrtc} ${kernel} "${PROJECT_BINARY_DIR}"
    DEPENDS ${sources} "${table}" build_support/nvrtc.py
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    COMMENT "Compiling ${kernel} for sm_70"
    VERBATIM)
  list(APPEND images ${outputs})
endforeach()

add_custom_target(images ALL DEPENDS ${images})
install(FILES ${images} DESTINATION .)
