# find_package(rdmareg) defines rdmareg::rdmareg: the library, <rdmareg.h> and <rdmareg.hpp>.
if(NOT TARGET rdmareg::rdmareg)
  # This file is in cmake/rdmareg below the library, and /lib may be a link to /usr/lib.
  get_filename_component(_rdmareg_lib "${CMAKE_CURRENT_LIST_DIR}/../.." REALPATH)
  get_filename_component(_rdmareg_include "${_rdmareg_lib}/@LIB_TO_PREFIX@/include" ABSOLUTE)
  add_library(rdmareg::rdmareg SHARED IMPORTED)
  set_target_properties(rdmareg::rdmareg PROPERTIES
    IMPORTED_LOCATION "${_rdmareg_lib}/librdmareg.so.1"
    IMPORTED_SONAME librdmareg.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_rdmareg_include}")
  unset(_rdmareg_lib)
  unset(_rdmareg_include)
endif()
