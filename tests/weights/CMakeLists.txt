foreach(folder layout cpu matrix schedule linear)
  add_subdirectory(${folder})
endforeach()
