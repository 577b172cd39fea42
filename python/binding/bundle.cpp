#include "welter/bundle.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/text.hpp"
#include "binding.hpp"
#include "storage/format/safetensors.hpp"
#include "storage/read/journal.hpp"
#include "storage/read/recognise.hpp"
#include "storage/read/report.hpp"
#include "storage/write/lone_blob.hpp"
#include "storage/write/save.hpp"

namespace welter::python {
namespace {

using namespace nb::literals;
using Path = std::filesystem::path;

// Ctrl-C, or an exception from `progress`, unwinds the native call, which then leaves nothing behind.
CallOptions call_of(int threads, nb::handle progress) {
  return {.threads = threads, .progress = [progress](std::uint64_t done_bytes, std::uint64_t total_bytes) {
            const nb::gil_scoped_acquire gil;
            if (PyErr_CheckSignals() != 0) throw nb::python_error();
            if (!progress.is_none()) progress(done_bytes, total_bytes);
            return true;
          }};
}

using Globs = std::vector<std::string>;

void bind_commands(nb::module_& module) {
  module.def(
      "pack",
      [](const Path& source, const std::optional<Path>& destination, const Globs& only, const Bases& bases,
         const Bases& source_bases, bool share, int threads, nb::handle progress) {
        const CallOptions call = call_of(threads, progress);
        const PackOptions options = {only, bases, source_bases, share};
        return to_json(destination ? pack(source, *destination, call, options) : pack_in_place(source, call, options));
      },
      "source"_a, "destination"_a.none(), "only"_a, "bases"_a, "source_bases"_a, "share"_a, "threads"_a,
      "progress"_a.none(), WithoutGil());
  module.def(
      "unpack",
      [](const Path& bundle, const std::optional<Path>& destination, const Globs& only, const Bases& bases,
         bool salvage, int threads, nb::handle progress) {
        const CallOptions call = call_of(threads, progress);
        if (destination) return to_json(unpack(bundle, *destination, call, {bases, only, salvage}));
        if (salvage || !only.empty()) throw Error("in_place rules out only and salvage, which restore a part");
        return to_json(unpack_in_place(bundle, call, bases));
      },
      "bundle"_a, "destination"_a.none(), "only"_a, "bases"_a, "salvage"_a, "threads"_a, "progress"_a.none(),
      WithoutGil());
  module.def(
      "save_files",
      [](const Path& staged, const Path& folder, const std::vector<std::string>& removed, bool pack, const Bases& bases,
         int threads) {
        return to_json(save_files(staged, folder, call_of(threads, Py_None), {removed, pack, bases}));
      },
      "staged"_a, "folder"_a, "removed"_a, "pack"_a, "bases"_a, "threads"_a, WithoutGil());
  module.def(
      "verify",
      [](const Path& bundle, const std::optional<Path>& against, const Bases& bases, int threads, nb::handle progress) {
        return to_json(verify(bundle, against, call_of(threads, progress), bases));
      },
      "bundle"_a, "against"_a.none(), "bases"_a, "threads"_a, "progress"_a.none(), WithoutGil());
  module.def(
      "update",
      [](const Path& bundle, int threads, nb::handle progress) {
        return to_json(update(bundle, call_of(threads, progress)));
      },
      "bundle"_a, "threads"_a, "progress"_a.none(), WithoutGil());
  module.def(
      "inspect",
      [](const Path& path, const Bases& bases, bool values, int threads, nb::handle progress) {
        return inspect(path, call_of(threads, progress), {bases, values, values});
      },
      "path"_a, "bases"_a, "values"_a, "threads"_a, "progress"_a.none(), WithoutGil());
  module.def("is_bundle", &is_bundle, "path"_a);
  // Every reader that has been taught asks this first, so none meets a mix of old and new shards, even ordinary ones.
  module.def(
      "is_packed_file",
      [](const Path& path) {
        storage::finish_journals_around(path);
        return is_packed_file(path);
      },
      "path"_a);
  module.def("finish_killed_saves", &storage::finish_journals_around, "path"_a, WithoutGil());
  module.def("base_places", &base_places, "bundle"_a);
}

void bind_reader(nb::module_& module) {
  module.attr("INDEX_TENSOR_NAME") = storage::kIndexTensorName;

  nb::class_<TensorEntry>(module, "TensorEntry")
      .def_ro("name", &TensorEntry::name)
      .def_ro("file", &TensorEntry::file)
      .def_ro("path", &TensorEntry::path)
      .def_ro("is_blob", &TensorEntry::is_blob)
      .def_prop_ro("dtype", [](const TensorEntry& entry) { return entry.type.dtype; })
      .def_prop_ro("shape", [](const TensorEntry& entry) { return entry.type.shape; });

  nb::class_<TensorReader>(module, "TensorReader")
      .def(nb::init<const Path&>(), "path"_a, WithoutGil())
      .def_static(
          "of_all", [](const std::vector<Path>& paths) { return TensorReader::of_all(paths); }, "paths"_a, WithoutGil())
      .def("open_bases", &TensorReader::open_bases, "bases"_a, WithoutGil())
      .def("needed_files", &TensorReader::needed_files)
      .def("omissions", &TensorReader::omissions)
      .def("tensors", &TensorReader::tensors)
      .def(
          "read",
          [](const TensorReader& reader, std::size_t tensor, Address out, std::size_t out_bytes, const Queue& queue) {
            reader.read(tensor, span_at(out, out_bytes), queue);
          },
          "tensor"_a, "out"_a, "out_bytes"_a, "queue"_a, WithoutGil())
      .def(
          "read_together",
          [](const TensorReader& reader, const std::vector<std::size_t>& tensors, Address out, std::size_t out_bytes,
             const Queue& queue) { reader.read_together(tensors, span_at(out, out_bytes), queue); },
          "tensors"_a, "out"_a, "out_bytes"_a, "queue"_a, WithoutGil())
      .def(
          "read_rows",
          [](const TensorReader& reader, std::size_t tensor, std::uint64_t first_row, std::uint64_t row_count,
             Address out, std::size_t out_bytes,
             const Queue& queue) { reader.read_rows(tensor, first_row, row_count, span_at(out, out_bytes), queue); },
          "tensor"_a, "first_row"_a, "row_count"_a, "out"_a, "out_bytes"_a, "queue"_a, WithoutGil());
}

void bind_blobs(nb::module_& module) {
  using Shape = std::vector<std::uint64_t>;
  module.def(
      "max_blob_bytes",
      [](const std::string& dtype, const Shape& shape) {
        return max_blob_bytes({dtype, shape});
      },
      "dtype"_a, "shape"_a);
  module.def(
      "encode_blob",
      [](const std::string& dtype, const Shape& shape, Address data, Address blob, int threads) {
        const TensorType type = {dtype, shape};
        return encode_blob(type, span_at(data, type.bytes()), span_at(blob, max_blob_bytes(type)), threads);
      },
      "dtype"_a, "shape"_a, "data"_a, "blob"_a, "threads"_a, WithoutGil());
  module.def(
      "decode_blob",
      [](Address blob, std::size_t blob_bytes, Address out, std::size_t out_bytes, const Queue& queue) {
        decode_blob(span_at(blob, blob_bytes), span_at(out, out_bytes), queue);
      },
      "blob"_a, "blob_bytes"_a, "out"_a, "out_bytes"_a, "queue"_a, WithoutGil());
}

}  // namespace

void bind_bundles(nb::module_& module) {
  bind_commands(module);
  bind_reader(module);
  bind_blobs(module);
  module.def("printable", &printable, "text"_a);
}

}  // namespace welter::python
