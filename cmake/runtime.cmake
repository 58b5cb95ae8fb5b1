# libfusee_runtime, shared and static, and all that `cmake --install` gives to those who use it.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The layers' objects are linked into one. So the static library needs no other, and only the C interface is in sight.
add_library(fusee_own_fmt STATIC src/api/standalone/fmt.cpp)
target_include_directories(fusee_own_fmt PRIVATE $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)
set(runtime_parts fusee_model fusee_format fusee_generate fusee_runtime fusee_core fusee_own_fmt)
list(TRANSFORM runtime_parts REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE runtime_archives)
set(runtime_object ${PROJECT_BINARY_DIR}/fusee_runtime.o)
add_custom_command(
  OUTPUT ${runtime_object}
  COMMAND ${CMAKE_LINKER} -r --force-group-allocation -o ${runtime_object} --whole-archive $<TARGET_FILE:fusee_api>
          --no-whole-archive ${runtime_archives}
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=fusee_* ${runtime_object}
  DEPENDS fusee_api ${runtime_parts}
  VERBATIM)
add_custom_target(runtime_object DEPENDS ${runtime_object})

foreach(kind SHARED STATIC)
  string(TOLOWER runtime_${kind} name)
  add_library(${name} ${kind} ${runtime_object})
  add_dependencies(${name} runtime_object)
  set_target_properties(${name} PROPERTIES OUTPUT_NAME fusee_runtime LINKER_LANGUAGE CXX LIBRARY_OUTPUT_DIRECTORY lib
                                           ARCHIVE_OUTPUT_DIRECTORY lib)
  target_include_directories(${name} INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endforeach()
set_target_properties(runtime_shared PROPERTIES EXPORT_NAME runtime SOVERSION 1)
# Its threads outlive their calls, so it must stay in memory.
target_link_options(runtime_shared PRIVATE -Wl,-z,nodelete)
set(system_libraries -lstdc++ -lm -ldl -lpthread)
target_link_libraries(runtime_shared PRIVATE ${system_libraries})
target_link_libraries(runtime_static INTERFACE ${system_libraries})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/fusee)
install(TARGETS runtime_shared runtime_static EXPORT fusee COMPONENT runtime)
install(EXPORT fusee FILE fusee-config.cmake NAMESPACE fusee:: DESTINATION ${package_folder} COMPONENT runtime)
write_basic_package_version_file(fusee-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/fusee-config-version.cmake DESTINATION ${package_folder} COMPONENT runtime)
install(DIRECTORY include/fusee TYPE INCLUDE COMPONENT runtime)
install(FILES ${DLPACK_FOLDER}/dlpack/dlpack.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/fusee/dlpack COMPONENT runtime)

cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}
           OUTPUT_VARIABLE headers_from_libraries)
list(JOIN system_libraries " " system_flags)
configure_file(cmake/fusee.pc.in fusee.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/fusee.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT runtime)
