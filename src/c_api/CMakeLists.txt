target_sources(welter PRIVATE c_api.cpp)
