# Which GPUs the portable kernels are compiled for.

# Sets `result` to the numbers of the architectures that get machine code, such as 80;90. A driver refuses PTX from a
# toolkit newer than itself, so each card needs machine code. A wheel is for every card. Any other build is for the cards
# that are present, or else for Hopper, and always for Ampere, whose code is the most portable.
function(welter_choose_gpus result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards RESULT_VARIABLE status ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${cards}")
  list(FILTER cards EXCLUDE REGEX "^[0-7]\\.")
  if(SKBUILD OR WELTER_ALL_GPUS)
    set(${result} 80 86 89 90 100 120 PARENT_SCOPE)
    return()
  elseif(NOT status EQUAL 0 OR NOT cards)
    set(${result} 80 90 PARENT_SCOPE)
    return()
  endif()

  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  set(chosen 80)
  foreach(card ${cards})
    string(REPLACE . "" own ${card})
    string(REGEX REPLACE "\\.." 0 first_of_family ${card})
    if(own IN_LIST known)
      list(APPEND chosen ${own})
    elseif(first_of_family IN_LIST known)
      list(APPEND chosen ${first_of_family})
    else()
      message(WARNING "This nvcc has no machine code for sm_${own}, so the driver will compile Hopper's PTX for it.")
      list(APPEND chosen 90)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES chosen)
  list(SORT chosen COMPARE NATURAL)
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

# Sets `result` to nvcc's options for those architectures. Most of nvcc's time goes into making PTX, so that is made
# only for Ampere and for Hopper, and assembled for each. The newer PTX is kept, for the driver to compile for other GPUs.
function(welter_gpu_options result architectures)
  list(TRANSFORM architectures PREPEND sm_)
  set(ampere ${architectures})
  set(hopper ${architectures})
  list(FILTER ampere INCLUDE REGEX "^sm_8.$")
  list(FILTER hopper EXCLUDE REGEX "^sm_8.$")
  list(JOIN ampere , ampere)
  list(JOIN hopper , hopper)
  if(hopper)
    set(${result} "-gencode=arch=compute_80,code=[${ampere}]" "-gencode=arch=compute_90,code=[${hopper},compute_90]" PARENT_SCOPE)
  else()
    set(${result} "-gencode=arch=compute_80,code=[${ampere},compute_80]" PARENT_SCOPE)
  endif()
endfunction()
