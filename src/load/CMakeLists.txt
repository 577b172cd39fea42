welter_add_subject(load DEPENDS storage weights/linear FOLDERS loading
  SOURCES budget.cpp decode_ahead.cpp merge.cpp pass.cpp tensor_reader.cpp ../loading/inspect.cpp)
target_link_libraries(welter_load PRIVATE nlohmann_json::nlohmann_json)
