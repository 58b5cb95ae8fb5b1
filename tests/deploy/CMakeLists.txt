# A project of a user's. The Python tests copy it out of the checkout, and build it against an installed runtime.
cmake_minimum_required(VERSION 3.20)
project(user LANGUAGES C CXX)
find_package(fusee 0.1 REQUIRED)

add_executable(embed embed.c)
target_link_libraries(embed PRIVATE fusee::runtime)
add_executable(embed_static embed.c)
target_link_libraries(embed_static PRIVATE fusee::runtime_static)
add_executable(misuse misuse.c)
target_link_libraries(misuse PRIVATE fusee::runtime)
add_executable(load load.cpp)
target_compile_features(load PRIVATE cxx_std_14)
target_link_libraries(load PRIVATE fusee::runtime_static)
