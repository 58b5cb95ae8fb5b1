find_package(GTest REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)

file(GLOB simulator_sources CONFIGURE_DEPENDS simulator/*.cpp)
add_library(fusee_simulator STATIC ${simulator_sources})
target_compile_options(fusee_simulator PRIVATE -O2)
target_link_libraries(fusee_simulator PUBLIC fusee_compile)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(fusee_tests ${sources})
# Test code is mostly assertion macros, which take far longer to optimise than to run.
target_compile_options(fusee_tests PRIVATE -O0)
target_precompile_headers(fusee_tests PRIVATE ${common_headers} <gtest/gtest.h>)
target_link_libraries(fusee_tests PRIVATE fusee_compile fusee_generate fusee_simulator GTest::gtest_main rapidcheck)

if(FUSEE_FILES)
  target_link_libraries(fusee_tests PRIVATE fusee_tune)
  add_dependencies(fusee_tests fusee_command)
  set_source_files_properties(tuning_test.cpp PROPERTIES COMPILE_DEFINITIONS FUSEE_COMMAND="$<TARGET_FILE:fusee_command>")
else()
  set_source_files_properties(race_test.cpp tuning_test.cpp PROPERTIES HEADER_FILE_ONLY ON)
endif()

add_executable(fusee_example ${PROJECT_SOURCE_DIR}/examples/extend.cpp)
target_link_libraries(fusee_example PRIVATE fusee_compile)
add_dependencies(fusee_tests fusee_example)
set_source_files_properties(extension_test.cpp PROPERTIES COMPILE_DEFINITIONS FUSEE_EXAMPLE="$<TARGET_FILE:fusee_example>")
