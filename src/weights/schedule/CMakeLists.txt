welter_add_subject(weights/schedule DEPENDS weights/matrix HEADERS plan.hpp
  SOURCES cost_model.cpp cycle_model.cpp generation.cpp launch_config.cpp plan.cpp rule.cpp schedule.cpp
          sm80.cpp sm90.cpp sm90_experts.cpp)
