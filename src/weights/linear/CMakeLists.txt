welter_add_subject(weights/linear DEPENDS weights/schedule HEADERS linear.hpp
  SOURCES linear.cpp norm.cpp product.cpp routing.cpp scheduler.cpp)
if(WELTER_HAS_CUDA)
  target_sources(welter_weights_linear PRIVATE cublas.cpp)
  target_link_libraries(welter_weights_linear PRIVATE ${CMAKE_DL_LIBS})
endif()
