#include "bundle/report.hpp"

namespace welter {
namespace bundle {

nlohmann::ordered_json json_of(const Report& report) {
  nlohmann::ordered_json json;
  json["original_bytes"] = report.original_bytes;
  json["stored_bytes"] = report.stored_bytes;
  json["seconds"] = report.seconds;
  json["warnings"] = report.warnings;
  if (!report.base_sha256.empty()) json["base_sha256"] = report.base_sha256;
  if (!report.changes.empty()) json["changes"] = report.changes;
  if (!report.losses.empty()) json["losses"] = report.losses;
  if (!report.left_out.empty()) json["left_out"] = report.left_out;
  json["files"] = nlohmann::ordered_json::array();
  for (const FileReport& file : report.files) {
    json["files"].push_back({{"path", file.path},
                             {"storage", file.storage},
                             {"original_bytes", file.original_bytes},
                             {"stored_bytes", file.stored_bytes}});
  }
  return json;
}

std::string text_of(const nlohmann::ordered_json& json) {
  return json.dump(-1, ' ', true, nlohmann::ordered_json::error_handler_t::replace);
}

}  // namespace bundle

std::string to_json(const Report& report) { return bundle::text_of(bundle::json_of(report)); }

}  // namespace welter
