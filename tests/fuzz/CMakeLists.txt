# A libFuzzer target for each parser. `make fuzz` builds them with Clang, and runs them.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    add_executable(fuzz_${name} EXCLUDE_FROM_ALL ${source})
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    # Only so that clang-tidy knows its flags.
    add_library(fuzz_${name} OBJECT EXCLUDE_FROM_ALL ${source})
  endif()
  target_link_libraries(fuzz_${name} PRIVATE fusee_import fusee_model)
endforeach()
