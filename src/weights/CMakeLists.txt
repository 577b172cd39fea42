# From the bottom up. Each of these folders is a subject of its own.
foreach(layer stored layout cpu cuda matrix schedule linear)
  add_subdirectory(${layer})
endforeach()
