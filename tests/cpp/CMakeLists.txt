find_package(GTest REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(fusee_tests ${sources})
# Test code is mostly assertion macros, which take far longer to optimise than to run.
target_compile_options(fusee_tests PRIVATE -O0)
target_link_libraries(fusee_tests PRIVATE fusee_compile GTest::gtest_main rapidcheck)
