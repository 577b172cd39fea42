welter_add_subject(c_api DEPENDS kv tune HEADERS welter.h SOURCES c_api.cpp)
