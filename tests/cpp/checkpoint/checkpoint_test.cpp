#include "checkpoint/checkpoint.h"

#include <chrono>
#include <set>

#include "checkpoint/checkpoint_writer.h"
#include "support/errors.h"
#include "support/temp_folder.h"

namespace halfweight {
namespace {

namespace fs = std::filesystem;
using test::error_of;
using test::write_file;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

void write_shard(const fs::path& path, const std::string& name, const std::vector<float>& values) {
  const TensorInfo info{name, kStoredFloat32, {std::ssize(values) / 2, 2}};
  fs::remove(path);
  SafetensorsWriter writer(path, {&info, 1});
  writer.write(name, std::as_bytes(std::span(values)));
  writer.finish();
}

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::path& path : fs::recursive_directory_iterator(folder)) names.insert(path.lexically_relative(folder));
  return names;
}

// A model of two shards, one of them a link as in the Hugging Face cache.
class CheckpointTest : public testing::Test {
 protected:
  CheckpointTest() {
    fs::create_directory(model);
    write_file(model / kConfigName, "{}");
    write_shard(model / "1.safetensors", "a", {1, 2, 3, 4});
    write_shard(root.path() / "blob", "b", {5, 6});
    fs::create_symlink("../blob", model / "2.safetensors");
    write_index(R"("a": "1.safetensors", "b": "2.safetensors")");
  }
  void write_index(const std::string& entries) {
    write_file(model / kIndexName, R"({"weight_map": {)" + entries + "}}");
  }
  std::string open_error() {
    return error_of([&] { Checkpoint{model}; });
  }
  std::string config_error(std::string_view json) {
    write_file(model / kConfigName, json);
    return error_of([&] { read_config(model); });
  }
  static void copy_tensors(const Checkpoint& source, CheckpointWriter& writer) {
    for (const char* name : {"a", "b"}) writer.write(name, source.read_stored(name));
  }

  test::TempFolder root;
  fs::path model = root.path() / "model";
  fs::path output = root.path() / "output";
};

TEST_F(CheckpointTest, ReadsShards) {
  const Checkpoint checkpoint(model);
  std::array<Half, 2> row{};
  checkpoint.read_rows("a", 1, DType::kFloat16, row);
  EXPECT_THAT(row, ElementsAre(0x4200, 0x4400));
  EXPECT_THAT(checkpoint.read_vector("b"), ElementsAre(5, 6));
  EXPECT_THAT(error_of([&] { checkpoint.read_rows("a", 2, DType::kFloat16, row); }), HasSubstr("reaches past"));
  EXPECT_THAT(error_of([&] { return checkpoint.read_vector("c"); }), HasSubstr("\"c\" is missing"));
}

TEST_F(CheckpointTest, RefusesAnIndexThatDisagreesWithTheShards) {
  write_index(R"("a": "2.safetensors", "b": "1.safetensors")");
  EXPECT_THAT(open_error(), HasSubstr("has no such tensor"));
  write_index(R"("a": "1.safetensors", "b": "3.safetensors")");
  EXPECT_THAT(open_error(), AllOf(HasSubstr("cannot open"), HasSubstr("3.safetensors")));
  write_shard(model / "3.safetensors", "a", {1, 2});
  EXPECT_THAT(open_error(), HasSubstr("is in both"));
  write_index("");
  EXPECT_THAT(open_error(), HasSubstr("names no shard"));
}

TEST_F(CheckpointTest, RefusesAnIndexThatLeavesTheFolder) {
  write_shard(root.path() / "outside.safetensors", "a", {1, 2});
  for (const std::string& shard :
       {std::string("../outside.safetensors"), (root.path() / "outside.safetensors").string()}) {
    write_index(R"("a": ")" + shard + '"');
    EXPECT_THAT(open_error(), HasSubstr("in the model's own folder"));
  }
}

TEST_F(CheckpointTest, AShardsNameCannotFloodOrSteerTheTerminal) {
  for (const std::string& stem : {std::string(2000, 'x'), std::string(R"(\u007f)"), std::string(R"(\u009b2J)")}) {
    write_index(R"("a": ")" + stem + R"(.safetensors")");
    EXPECT_THAT(open_error(), AllOf(HasSubstr("in the model's own folder"), testing::SizeIs(testing::Lt(500))));
  }
  write_shard(model / "£ 模型.safetensors", "a", {1, 2});
  write_index(R"("a": "£ 模型.safetensors")");
  EXPECT_EQ(open_error(), "");
}

TEST_F(CheckpointTest, NamesWeightsThatItCannotRead) {
  fs::remove(model / kIndexName);
  EXPECT_THAT(open_error(), HasSubstr(kIndexName));
  fs::remove(model / "1.safetensors");
  fs::remove(model / "2.safetensors");
  EXPECT_THAT(open_error(), HasSubstr("has no weights"));
  write_file(model / "pytorch_model.bin", "");
  EXPECT_THAT(open_error(), HasSubstr("only PyTorch .bin"));
  write_file(model / "model.gguf", "");
  EXPECT_THAT(error_of([&] { read_config(model / "model.gguf"); }), HasSubstr("GGUF"));
  EXPECT_THAT(error_of([&] { read_config(output); }), HasSubstr("does not exist"));
  EXPECT_THAT(error_of([&] { read_config(root.path()); }), HasSubstr("not a model folder"));
}

TEST_F(CheckpointTest, RefusesAnUnknownFormOfWeightsByName) {
  EXPECT_THAT(config_error(R"({"quantization_config": {"quant_method": "hqq"}})"), HasSubstr("hqq"));
  EXPECT_THAT(config_error(R"({"quantization_config": {"load_in_4bit": true}})"), HasSubstr("load_in_4bit"));
  EXPECT_THAT(config_error(R"({"compression_config": {"sparsity_config": {"format": "marlin-24"}}})"),
              HasSubstr("marlin-24"));
  const std::string dense =
      R"({"quantization_config": {"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense"})";
  EXPECT_EQ(config_error(dense + "}}"), "");
  EXPECT_EQ(config_error(R"({"quantization_config": null})"), "");
  EXPECT_EQ(config_error(R"({"compression_config": {"sparsity_config": {"format": "dense-sparsity"}}})"), "");
  EXPECT_FALSE(declares_encodings(read_config(model)));
}

TEST_F(CheckpointTest, RefusesAnAdapterBesideTheWeightsOrAlone) {
  for (const char* name : {"adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"}) {
    for (const fs::path& folder : {model, root.path()}) {
      write_file(folder / name, "{}");
      EXPECT_THAT(error_of([&] { read_config(folder); }), AllOf(HasSubstr(name), HasSubstr("merge_and_unload")));
      fs::remove(folder / name);
    }
  }
}

TEST_F(CheckpointTest, AShardThatIsCutShortOrOverwrittenWhileOpenIsNamed) {
  const fs::path shard = model / "1.safetensors";
  const std::string contents = test::read_file(shard);
  fs::last_write_time(shard, fs::last_write_time(shard) - std::chrono::hours(1));
  const Checkpoint checkpoint(model);
  const auto names_the_shard = AllOf(HasSubstr("1.safetensors"), HasSubstr("cut short or changed"));
  std::array<Half, 2> row{};

  fs::resize_file(shard, contents.size() - 1);
  EXPECT_THAT(error_of([&] { checkpoint.read_rows("a", 1, DType::kFloat16, row); }), names_the_shard);
  fs::resize_file(shard, contents.size());
  EXPECT_THAT(error_of([&] { return checkpoint.read_stored("a"); }), names_the_shard);
  EXPECT_THAT(error_of([&] { return checkpoint.read_vector("a"); }), names_the_shard);

  fs::remove(root.path() / "blob");
  EXPECT_THAT(checkpoint.read_vector("b"), ElementsAre(5, 6));
}

TEST_F(CheckpointTest, AWrittenFolderAppearsWholeWithItsCompanions) {
  fs::create_directory(model / "additional_chat_templates");
  for (const char* name : {"tokenizer.json", "chat_template.jinja", "LICENSE.txt",
                           "additional_chat_templates/tools.jinja", "pytorch_model.bin", "README.md"}) {
    write_file(model / name, name);
  }
  const Checkpoint source(model);
  CheckpointWriter writer(source, output / "");
  copy_tensors(source, writer);
  EXPECT_FALSE(fs::exists(output));
  writer.publish();

  EXPECT_THAT(names_in(output), ElementsAre("1.safetensors", "2.safetensors", "LICENSE.txt",
                                            "additional_chat_templates", "additional_chat_templates/tools.jinja",
                                            "chat_template.jinja", kConfigName, kIndexName, "tokenizer.json"));
  EXPECT_EQ(test::read_file(output / "tokenizer.json"), "tokenizer.json");
  EXPECT_THAT(Checkpoint(output).read_vector("b"), ElementsAre(5, 6));
}

TEST_F(CheckpointTest, AnUnfinishedFolderLeavesNothing) {
  const std::set<std::string> before = names_in(root.path());
  const Checkpoint source(model);
  EXPECT_THAT(error_of([&] { CheckpointWriter(source, output).publish(); }), HasSubstr("not written in full"));
  EXPECT_THAT(error_of([&] { StagedFolder(output, std::int64_t{1} << 62U); }), HasSubstr("make room"));
  EXPECT_EQ(names_in(root.path()), before);
}

TEST_F(CheckpointTest, NeverReplacesAnOutput) {
  const Checkpoint source(model);
  EXPECT_THAT(error_of([&] { CheckpointWriter(source, model); }), HasSubstr("already exists"));

  CheckpointWriter writer(source, output);
  copy_tensors(source, writer);
  fs::create_directory(output);
  write_file(output / "theirs", "");
  EXPECT_THAT(error_of([&] { writer.publish(); }), HasSubstr("it is complete in"));
  EXPECT_THAT(names_in(output), ElementsAre("theirs"));
}

TEST_F(CheckpointTest, ReadsAnyRegionOfAMatrix) {
  const Checkpoint checkpoint(model);
  const auto read = [&](const Region& region) {
    std::vector<Half> halves(region.rows * region.columns);
    checkpoint.read_region("a", region, DType::kFloat16, halves.data());
    std::vector<float> values(halves.size());
    std::ranges::transform(halves, values.begin(), [](Half value) { return to_float(value, DType::kFloat16); });
    return values;
  };
  EXPECT_THAT(read({.rows = 2, .columns = 2}), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(read({.rows = 2, .first_column = 1, .columns = 1}), ElementsAre(2, 4));
  EXPECT_THAT(read({.first_row = 1, .rows = 1, .columns = 1}), ElementsAre(3));
  EXPECT_THROW(read({.rows = 1, .first_column = 1, .columns = 2}), std::logic_error);
  EXPECT_THROW(read({.first_row = 1, .rows = 2, .columns = 1}), Error);
}

}  // namespace
}  // namespace halfweight
