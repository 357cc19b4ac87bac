#include "checkpoint/safetensors.h"

#include "base/text.h"
#include "checkpoint/safetensors_writer.h"
#include "support/errors.h"
#include "support/temp_folder.h"

namespace halfweight {
namespace {

using test::error_of;
using testing::HasSubstr;

std::string file_of(const std::string& header, std::size_t data_bytes) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + std::string(data_bytes, 'x');
}

std::string entry(std::string_view name, std::string_view shape, std::string_view offsets,
                  std::string_view type = "F16") {
  return text('"', name, R"(":{"dtype":")", type, R"(","shape":)", shape, R"(,"data_offsets":)", offsets, "}");
}

class SafetensorsTest : public testing::Test {
 protected:
  void replace_file(const std::string& contents) const {
    std::filesystem::remove(path);  // Some file systems wait for the disk when a file is overwritten.
    test::write_file(path, contents);
  }
  std::string error_for(const std::string& contents) {
    replace_file(contents);
    return error_of([&] { SafetensorsFile{path}; });
  }
  std::string error_for(const std::string& entries, std::size_t data_bytes) {
    return error_for(file_of("{" + entries + "}", data_bytes));
  }

  test::TempFolder folder;
  std::filesystem::path path = folder.path() / "model.safetensors";
  std::string valid_header = "{" + entry("a", "[2,3]", "[0,12]") + "," + entry("b", "[]", "[12,16]", "F32") + "," +
                             entry("c", "[0]", "[12,12]") + "}";
};

TEST_F(SafetensorsTest, ReadsWhatItWritesInAnyOrderAndInPieces) {
  const std::vector<TensorInfo> infos = {{"odd \"name\"", *find_element_type("U8"), {3}},
                                         {"wide", kStoredFloat32, {1, 2}}};
  SafetensorsWriter writer(path, infos);
  const auto write = [&](int i, std::string_view bytes) {
    writer.write(infos[i].name, std::as_bytes(std::span(bytes)));
  };
  write(1, "1234");
  write(0, "abc");
  EXPECT_THAT(error_of([&] { writer.finish(); }), HasSubstr("not written in full"));
  write(1, "5678");
  EXPECT_THAT(error_of([&] { write(1, "9"); }), HasSubstr("too many bytes"));
  const std::int64_t size = writer.finish();

  const SafetensorsFile read(path);
  EXPECT_EQ(read.file.size(), size);
  ASSERT_EQ(read.tensors.size(), 2);
  EXPECT_EQ(read.tensors[0].offset % 8, 0);
  EXPECT_EQ(read.tensors[0].info.shape, infos[1].shape);
  EXPECT_EQ(read.file.characters(read.tensors[0].offset, 8), "12345678");
  EXPECT_EQ(read.tensors[1].info.name, infos[0].name);
  EXPECT_EQ(read.file.characters(read.tensors[1].offset, 3), "abc");
  EXPECT_THAT(error_of([&] { SafetensorsWriter(path, infos); }), HasSubstr("exists"));
}

TEST_F(SafetensorsTest, RefusesEveryTruncation) {
  const std::string whole = file_of(valid_header, 16);
  EXPECT_EQ(error_for(whole), "");
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(error_for(whole.substr(0, size)), HasSubstr("is truncated")) << size;
  }
  EXPECT_THAT(error_for(whole + "x"), HasSubstr("is too long"));
}

TEST_F(SafetensorsTest, RefusesInconsistentHeaders) {
  const std::string first = entry("a", "[2]", "[0,4]") + ",";
  EXPECT_THAT(error_for(first + entry("b", "[2]", "[2,6]"), 6), HasSubstr("overlaps"));
  EXPECT_THAT(error_for(first + entry("b", "[2]", "[6,10]"), 10), HasSubstr("follows a gap"));
  for (const char* offsets : {"[0,6]", "[4,0]", "[-4,0]", "[4]", "[0,18446744073709551615]", "null"}) {
    EXPECT_THAT(error_for(entry("a", "[2]", offsets), 4), HasSubstr("a.data_offsets")) << offsets;
  }
  for (const char* shape : {"[-1,-2]", "[4294967296,4294967296]", "[2.5]", "\"2\""}) {
    EXPECT_THAT(error_for(entry("a", shape, "[0,0]"), 0), HasSubstr("a.shape")) << shape;
  }
  EXPECT_THAT(error_for(entry("a", "[2]", "[0,1]", "F4"), 1), HasSubstr("\"F4\""));
}

TEST_F(SafetensorsTest, NamesFilesThatAreSomethingElse) {
  EXPECT_THAT(error_for("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
              HasSubstr("git lfs pull"));
  EXPECT_THAT(error_for("<!DOCTYPE html><html></html>"), HasSubstr("not a safetensors file"));
  EXPECT_THAT(error_of([&] { SafetensorsFile{folder.path()}; }), HasSubstr("not a regular file"));
}

TEST_F(SafetensorsTest, AMutatedFileIsRefusedOrKeepsItsTensorsInside) {
  std::mt19937 random(1);
  int refused = 0;
  constexpr int kTrials = 2000;
  for (int trial = 0; trial < kTrials; ++trial) {
    replace_file(trial % 4 == 0 ? test::mutated(file_of(valid_header, 16), 24, random)
                                : file_of(test::mutated(valid_header, valid_header.size(), random), 16));
    const std::string error = error_of([&] {
      const SafetensorsFile read(path);
      for (const StoredTensor& tensor : read.tensors) EXPECT_LE(tensor.offset + tensor.info.bytes(), read.file.size());
    });
    refused += error.empty() ? 0 : 1;
  }
  EXPECT_GT(refused, kTrials / 2);
  EXPECT_LT(refused, kTrials);
}

}  // namespace
}  // namespace halfweight
