# From the bottom up. Each of these folders is a subject of its own.
foreach(layer layout cpu cuda matrix schedule linear)
  add_subdirectory(${layer})
endforeach()
