foreach(folder codec format fuzz read write)
  add_subdirectory(${folder})
endforeach()
