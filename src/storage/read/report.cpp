#include "storage/read/report.hpp"

#include "base/json.hpp"

namespace welter {
namespace storage {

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

}  // namespace storage

std::string to_json(const Report& report) { return json_text(storage::json_of(report)); }

}  // namespace welter
