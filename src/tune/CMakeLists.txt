welter_add_subject(tune DEPENDS load
  SOURCES plan_file.cpp projections.cpp stack.cpp stopwatch.cpp tune.cpp tune_model.cpp)
target_link_libraries(welter_tune PRIVATE nlohmann_json::nlohmann_json)
