target_sources(welter PRIVATE codebook.cpp sections.cpp)
