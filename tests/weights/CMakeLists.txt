foreach(folder stored layout cpu matrix schedule linear)
  add_subdirectory(${folder})
endforeach()
