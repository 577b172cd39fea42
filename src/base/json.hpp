// JSON for a terminal or a pipe.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace welter {

/// ASCII text, so that no name in it can steer a terminal. Bytes of a path that are not UTF-8 become U+FFFD.
inline std::string json_text(const nlohmann::ordered_json& json) {
  return json.dump(-1, ' ', true, nlohmann::ordered_json::error_handler_t::replace);
}

}  // namespace welter
