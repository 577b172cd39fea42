# From the bottom up. Each of these folders is a subject of its own.
foreach(layer codec format containers cuda read write)
  add_subdirectory(${layer})
endforeach()
