welter_add_subject(load DEPENDS storage/write weights/linear
  SOURCES budget.cpp decode_ahead.cpp inspect.cpp merge.cpp pass.cpp streamed_linear.cpp streamer.cpp)
target_link_libraries(welter_load PRIVATE nlohmann_json::nlohmann_json)
