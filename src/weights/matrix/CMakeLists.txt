welter_add_subject(weights/matrix DEPENDS weights/cpu weights/cuda SOURCES backend.cpp encode.cpp matrix.cpp)
