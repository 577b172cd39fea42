welter_add_subject(weights/layout DEPENDS base HEADERS matrix.hpp product.hpp routing.hpp
  SOURCES codebook.cpp sections.cpp)
