cmake_minimum_required(VERSION 3.25)
project(fusee LANGUAGES C CXX)

option(FUSEE_PYTHON "Build the Python module" ON)
option(FUSEE_TESTS "Build the C++ tests" OFF)
option(FUSEE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(FUSEE_LLVM "Build the CPU backend; without it only GPUs are served, and few constants are folded" ON)
option(FUSEE_CACHE "Build the cache on disk, which needs xxHash and cereal" ON)
set(FUSEE_FMT_HEADERS "" CACHE PATH "Use fmt from its headers in this folder, such as PyTorch's, and not as a library")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# The hot loops are generated at run time, so the compiler itself is built for a short build.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")

find_program(CCACHE ccache)
if(CCACHE)
  # With relative paths, other build folders and checkouts share the cache. The sloppiness is for precompiled headers.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_SLOPPINESS=pch_defines,time_macros
                                  ${CCACHE})
endif()

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffunction-sections -fdata-sections)
# The cache tells builds apart by their ids.
add_link_options(-Wl,--gc-sections,--build-id)
if(FUSEE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

if(FUSEE_FMT_HEADERS)
  add_library(fmt::fmt INTERFACE IMPORTED)
  target_include_directories(fmt::fmt INTERFACE ${FUSEE_FMT_HEADERS})
  target_compile_definitions(fmt::fmt INTERFACE FMT_HEADER_ONLY)
else()
  find_package(fmt REQUIRED)
endif()
find_package(Threads REQUIRED)

# Parsing these is a third of the time that a file takes.
set(common_headers algorithm array atomic cmath functional map memory mutex optional set span string unordered_map
                   unordered_set variant vector fmt/core.h)
list(TRANSFORM common_headers REPLACE ".+" "<\\0>")

# One target per folder. Each sees only its own headers and those of the layers that it names, so a wrong dependency
# fails to build.
function(fusee_layer folder)
  string(REPLACE "/" "_" name ${folder})
  file(GLOB sources CONFIGURE_DEPENDS src/${folder}/*.cpp)
  add_library(fusee_${name} STATIC ${sources})
  set(headers ${PROJECT_BINARY_DIR}/layers/${name})
  cmake_path(GET folder PARENT_PATH parent)
  file(MAKE_DIRECTORY ${headers}/${parent})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/src/${folder} ${headers}/${folder} SYMBOLIC)
  target_include_directories(fusee_${name} PUBLIC ${headers})
  target_link_libraries(fusee_${name} PUBLIC ${ARGN})
  if(name STREQUAL core)
    target_precompile_headers(fusee_core PRIVATE ${common_headers})
  else()
    target_precompile_headers(fusee_${name} REUSE_FROM fusee_core)
  endif()
endfunction()

fusee_layer(core fmt::fmt)
fusee_layer(runtime fusee_core Threads::Threads ${CMAKE_DL_LIBS})
fusee_layer(graph fusee_core)
fusee_layer(dispatch fusee_graph)
fusee_layer(ops fusee_dispatch)
fusee_layer(passes fusee_ops)
fusee_layer(kernel fusee_graph)
fusee_layer(kernel/simt fusee_kernel)
fusee_layer(backend/cpu fusee_kernel fusee_runtime)
fusee_layer(backend/gpu fusee_kernel_simt fusee_runtime)
fusee_layer(compile fusee_passes fusee_backend_cpu fusee_backend_gpu)

if(FUSEE_LLVM)
  find_program(LLVM_CONFIG NAMES llvm-config-19 llvm-config-20 llvm-config-21 llvm-config REQUIRED)
  foreach(query version includedir libdir)
    execute_process(COMMAND ${LLVM_CONFIG} --${query} OUTPUT_VARIABLE llvm_${query} OUTPUT_STRIP_TRAILING_WHITESPACE)
  endforeach()
  if(llvm_version VERSION_LESS 19)
    message(FATAL_ERROR "Fusee needs LLVM 19 or later (Debian: llvm-19-dev), but ${LLVM_CONFIG} is ${llvm_version}")
  endif()
  execute_process(COMMAND ${LLVM_CONFIG} --link-static --libs passes object x86codegen aarch64codegen
                  OUTPUT_VARIABLE llvm_libraries OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  separate_arguments(llvm_libraries)
  add_library(llvm INTERFACE)
  target_include_directories(llvm SYSTEM INTERFACE ${llvm_includedir})
  target_link_directories(llvm INTERFACE ${llvm_libdir})
  target_link_libraries(llvm INTERFACE ${llvm_libraries} z zstd)
  target_link_libraries(fusee_backend_cpu PRIVATE llvm)
else()
  set_source_files_properties(src/backend/cpu/codegen.cpp src/backend/cpu/llvm_ir.cpp PROPERTIES HEADER_FILE_ONLY ON)
  target_sources(fusee_backend_cpu PRIVATE src/backend/cpu/without_llvm/codegen.cpp)
endif()

if(NOT FUSEE_CACHE)
  set_source_files_properties(src/compile/cache.cpp src/compile/encoding.cpp PROPERTIES HEADER_FILE_ONLY ON)
  target_sources(fusee_compile PRIVATE src/compile/without_cache/cache.cpp)
endif()

if(FUSEE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB bindings CONFIGURE_DEPENDS python/bindings/*.cpp)
  nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE ${bindings})
  target_link_libraries(_native PRIVATE fusee_compile)
  # Every call of a model goes through these.
  set_source_files_properties(python/bindings/assumptions.cpp python/bindings/runner.cpp PROPERTIES COMPILE_OPTIONS -O2)
  set_source_files_properties(python/bindings/library.cpp PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/include)
  # Triton brings an LLVM of its own into the process, so ours must stay out of sight.
  target_link_options(_native PRIVATE -Wl,--exclude-libs,ALL)
  install(TARGETS _native LIBRARY DESTINATION fusee COMPONENT python)
endif()

if(FUSEE_TESTS)
  add_subdirectory(tests/cpp)
endif()
