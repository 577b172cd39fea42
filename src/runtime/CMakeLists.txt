target_sources(welter PRIVATE backend.cpp cost_model.cpp encode.cpp fused_plan.cpp matrix.cpp product.cpp schedule.cpp schedule_rule.cpp)
target_sources(welter PRIVATE inspect.cpp merged.cpp tensor_reader.cpp)
target_sources(welter PRIVATE budget.cpp decode_ahead.cpp plan.cpp plan_file.cpp tune.cpp)

if(WELTER_HAS_CUDA)
  target_sources(welter PRIVATE cublas.cpp)
  target_link_libraries(welter PRIVATE ${CMAKE_DL_LIBS})
endif()
