cmake_minimum_required(VERSION 3.25)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version ${version})
project(fusee VERSION ${version} LANGUAGES C CXX)

option(FUSEE_PYTHON "Build the Python module" ON)
option(FUSEE_TESTS "Build the C++ tests" OFF)
set(FUSEE_SANITIZE "" CACHE STRING "ON for ASan and UBSan, or what to give to -fsanitize")
option(FUSEE_LLVM "Build the CPU backend; without it only GPUs are served, and few constants are folded" ON)
option(FUSEE_CACHE "Build the cache on disk, which needs xxHash and FlatBuffers" ON)
option(FUSEE_FILES "Build all that writes or runs .fusee files, if the cache is built" ON)
option(FUSEE_COMPILER "Build the compiler; without it, the command and the Python module only run files" ON)
option(FUSEE_RUNTIME_ONLY "Build only libfusee_runtime, which needs neither LLVM nor Python" OFF)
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
  string(REGEX REPLACE "^(ON|1)$" "address,undefined" sanitizers ${FUSEE_SANITIZE})
  add_compile_options(-fsanitize=${sanitizers} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${sanitizers})
endif()
# The static runtime hides its symbols, which cannot be done to unique ones.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique>)

if(FUSEE_RUNTIME_ONLY)
  # Its few functions are compiled in, so a cross build needs only the host's headers.
  add_library(fmt::fmt INTERFACE IMPORTED)
elseif(FUSEE_FMT_HEADERS)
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
# fails to build. `parts_of_<name>` lists the subfolders that belong to it.
function(fusee_layer folder)
  string(REPLACE "/" "_" name ${folder})
  file(GLOB sources CONFIGURE_DEPENDS src/${folder}/*.cpp)
  foreach(part ${parts_of_${name}})
    file(GLOB more CONFIGURE_DEPENDS src/${folder}/${part}/*.cpp)
    list(APPEND sources ${more})
  endforeach()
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
set(parts_of_runtime cpu cuda opencl)
fusee_layer(runtime fusee_core Threads::Threads ${CMAKE_DL_LIBS})
fusee_layer(generate fusee_core Threads::Threads)
# These go over the whole vocabulary for each token.
set_source_files_properties(src/generate/log_softmax.cpp src/generate/sampling.cpp
                            PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(src/core/version.cpp PROPERTIES COMPILE_DEFINITIONS FUSEE_VERSION="${PROJECT_VERSION}")

if(FUSEE_CACHE)
  fusee_layer(format fusee_runtime fusee_generate)
  find_program(FLATC flatc REQUIRED)
  set(tables ${PROJECT_BINARY_DIR}/generated/fusee_generated.h)
  add_custom_command(OUTPUT ${tables} DEPENDS src/format/fusee.fbs
                     COMMAND ${FLATC} --cpp -o generated ${PROJECT_SOURCE_DIR}/src/format/fusee.fbs)
  add_custom_target(tables DEPENDS ${tables})
  add_dependencies(fusee_format tables)
  target_include_directories(fusee_format SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/generated)
  # Loading checks every weight.
  set_source_files_properties(src/format/blobs.cpp src/format/model_file.cpp
                              PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
else()
  set(FUSEE_FILES OFF)
endif()

if(FUSEE_FILES)
  find_path(DLPACK_FOLDER dlpack/dlpack.h PATHS /usr/include REQUIRED)
  fusee_layer(model fusee_format)
  target_include_directories(fusee_model PUBLIC include ${DLPACK_FOLDER})
  fusee_layer(api fusee_model)
  include(cmake/runtime.cmake)
endif()
if(FUSEE_RUNTIME_ONLY)
  return()
endif()

if(FUSEE_FILES)
  find_library(ZIP_LIBRARY zip REQUIRED)
  fusee_layer(tensor_files fusee_format ${ZIP_LIBRARY})
  fusee_layer(measure fusee_runtime)
  fusee_layer(cli fusee_api fusee_measure fusee_tensor_files)
endif()

if(FUSEE_COMPILER)
  include(cmake/compiler.cmake)
else()
  set(without_compiler FUSEE_WITHOUT_COMPILER)
endif()

if(FUSEE_FILES)
  add_executable(fusee_command src/cli/main/main.cpp)
  target_link_libraries(fusee_command PRIVATE fusee_cli $<TARGET_NAME_IF_EXISTS:fusee_cli_compiling>)
  target_compile_definitions(fusee_command PRIVATE ${without_compiler})
  # Relocating LLVM's tables would take longer than loading a model.
  target_link_options(fusee_command PRIVATE -no-pie)
  # Optimising the parser of arguments would take a minute.
  target_compile_options(fusee_command PRIVATE -O0)
  set_target_properties(fusee_command PROPERTIES OUTPUT_NAME fusee RUNTIME_OUTPUT_DIRECTORY bin)
  install(TARGETS fusee_command COMPONENT command)
  if(SKBUILD)
    install(TARGETS fusee_command DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT wheel_command EXCLUDE_FROM_ALL)
  endif()
endif()

if(FUSEE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  if(FUSEE_COMPILER)
    file(GLOB bindings CONFIGURE_DEPENDS python/bindings/*.cpp)
  else()
    set(bindings module generating loaded_model measuring pytorch signals structure)
    list(TRANSFORM bindings REPLACE ".+" "python/bindings/\\0.cpp")
  endif()
  nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE ${bindings})
  foreach(layer calibrate explain package generate measure model)
    target_link_libraries(_native PRIVATE $<TARGET_NAME_IF_EXISTS:fusee_${layer}>)
  endforeach()
  target_compile_definitions(_native PRIVATE ${without_compiler})
  if(NOT FUSEE_FILES)
    set_source_files_properties(python/bindings/model_files.cpp python/bindings/tuning.cpp python/bindings/measuring.cpp
                                python/bindings/loaded_model.cpp python/bindings/structure.cpp
                                PROPERTIES HEADER_FILE_ONLY ON)
    target_compile_definitions(_native PRIVATE FUSEE_WITHOUT_FILES)
  endif()
  # Every call of a model goes through these.
  set_source_files_properties(python/bindings/assumptions.cpp python/bindings/runner.cpp python/bindings/watching.cpp
                              python/bindings/loaded_model.cpp python/bindings/pytorch.cpp
                              python/bindings/structure.cpp python/bindings/outputs.cpp
                              python/bindings/running_call_outs.cpp PROPERTIES COMPILE_OPTIONS -O2)
  set_source_files_properties(python/bindings/library.cpp PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/include)
  # Triton brings an LLVM of its own into the process, so ours must stay out of sight.
  target_link_options(_native PRIVATE -Wl,--exclude-libs,ALL)
  install(TARGETS _native LIBRARY DESTINATION fusee COMPONENT python EXCLUDE_FROM_ALL)
  install(FILES include/fusee/kernel.h DESTINATION fusee/include/fusee COMPONENT python EXCLUDE_FROM_ALL)
endif()

if(FUSEE_TESTS)
  add_subdirectory(tests/cpp)
endif()
if(FUSEE_FILES AND FUSEE_COMPILER AND EXISTS ${PROJECT_SOURCE_DIR}/tests/fuzz)
  add_subdirectory(tests/fuzz)
endif()
