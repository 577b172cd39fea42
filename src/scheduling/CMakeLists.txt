target_sources(welter PRIVATE cost_model.cpp experts_rule.cpp fused_plan.cpp plan.cpp plan_file.cpp schedule.cpp schedule_rule.cpp scheduler.cpp)
