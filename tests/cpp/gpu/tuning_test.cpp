// The tuning table and the choice of a setting. None of this needs a GPU.
#include <gmock/gmock.h>

#include <random>

#include "backend/gpu/measure/choice.h"
#include "backend/gpu/tuning/table.h"
#include "support/codecs.h"
#include "support/temp_folder.h"

namespace halfweight::test {
namespace {

namespace fs = std::filesystem;
using gpu::Tuning;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

const gpu::DeviceInfo kDevice{.name = "Some GPU/\"80 GB\"", .multiprocessors = 132};
constexpr gpu::MatrixShape kMatrix{6144, 4096, named("bitmap12"), DType::kBFloat16};
constexpr gpu::MatrixShape kOtherMatrix{6144, 4096, named("dense16"), DType::kFloat16};
constexpr gpu::HeadShape kHeads{32, 8, 128};

bool is_empty(const Tuning& tuning) { return tuning.matrices.empty() && tuning.attention.empty(); }

class TuningTable : public testing::Test {
 protected:
  void SetUp() override { gpu::save_tuning(kDevice, {.matrices = {{kMatrix, {2, 384}}}, .attention = {{kHeads, 33}}}); }
  void TearDown() override { fs::remove_all(path().parent_path()); }
  static fs::path path() { return gpu::table_path(kDevice); }
};

TEST_F(TuningTable, LiesInTheCacheAndGivesBackItsChoices) {
  EXPECT_EQ(path().parent_path(), fs::path(std::getenv("XDG_CACHE_HOME")) / "halfweight" / "tuning");
  EXPECT_THAT(std::vector(fs::directory_iterator(path().parent_path()), {}), ElementsAre(path()));
  const Tuning tuning = gpu::load_tuning(kDevice);
  for (const bool has_epilogue : {false, true})
    EXPECT_THAT(tuning.crossovers(kDevice, kMatrix, has_epilogue), testing::FieldsAre(2, 384));
  EXPECT_EQ(tuning.attention_splits(kDevice, kHeads), 33);
}

// This is how the first release wrote a table, but for its version, which must be the current one for any to be used.
TEST_F(TuningTable, LoadsWithTheOldNameOfAttentionSplits) {
  const std::string current = read_file(path());
  write_file(path(), current.substr(0, current.find(R"("matrices")")) + R"("matrices": {
    "6144x4096 bitmap12 bfloat16": {"rows": 6144, "columns": 4096, "format": "bitmap12", "dtype": "bfloat16", )"
                                                                        R"("gemv_tokens": 1, "flat_tokens": 768}
  },
  "attention": {
    "32/8 heads of 128": {"heads": 32, "kv_heads": 8, "head_dim": 128, "wave_items": 24}
  }
})");
  EXPECT_THAT(gpu::load_tuning(kDevice).matrices, ElementsAre(Pair(kMatrix, testing::FieldsAre(1, 768))));
  EXPECT_THAT(gpu::load_tuning(kDevice).attention, ElementsAre(Pair(kHeads, 24)));
}

TEST(BuiltInTuning, FollowsTheGpu) {
  const gpu::DeviceInfo portable{.kernel_set = gpu::KernelSet::kPortable, .multiprocessors = 60};
  EXPECT_EQ(Tuning{}.attention_splits(kDevice, kHeads), 16);
  EXPECT_EQ(Tuning{}.attention_splits(portable, kHeads), 30);
  EXPECT_EQ(Tuning{}.crossovers(kDevice, kMatrix, false).path(1024), gpu::Path::kFlat);
  EXPECT_EQ(Tuning{}.crossovers(portable, kMatrix, false).path(1024), gpu::Path::kExpand);
}

TEST_F(TuningTable, KeepsOtherModelsEntriesAndReplacesItsOwn) {
  gpu::save_tuning(kDevice, {.matrices = {{kOtherMatrix, {0, 1024}}}, .attention = {{kHeads, 16}}});
  const Tuning tuning = gpu::load_tuning(kDevice);
  EXPECT_THAT(tuning.matrices, testing::UnorderedElementsAre(Pair(kMatrix, testing::FieldsAre(2, 384)),
                                                             Pair(kOtherMatrix, testing::FieldsAre(0, 1024))));
  EXPECT_THAT(tuning.attention, ElementsAre(Pair(kHeads, 16)));
}

TEST_F(TuningTable, BelongsToOneKindOfGpu) {
  for (const gpu::DeviceInfo& other : {gpu::DeviceInfo{.name = "Another GPU", .multiprocessors = 132},
                                       gpu::DeviceInfo{.name = kDevice.name, .multiprocessors = 114}}) {
    EXPECT_TRUE(is_empty(gpu::load_tuning(other)));
    fs::copy_file(path(), gpu::table_path(other));
    EXPECT_TRUE(is_empty(gpu::load_tuning(other)));
  }
}

TEST_F(TuningTable, IsIgnoredIfStaleOrOutOfRange) {
  const std::string good = read_file(path());
  const std::vector<std::pair<std::string, std::string>> edits = {
      {R"("version": ")", R"("version": "9)"},
      {R"("gemv_tokens": 2)", R"("gemv_tokens": 5)"},
      {R"("gemv_tokens": 2)", R"("gemv_tokens": -1)"},
      {R"("gemv_tokens": 2,)", ""},
      {": 384", ": 1"},
      {": 384", ": 1e30"},
      {": 384", R"(: "384")"},
      {": 33", ": 0"},
      {": 33", ": 100000"},
      {R"("bitmap12")", R"("bitmap3")"},
      {"{", "{" + std::string(gpu::kMaxTableBytes, ' ')},
      {": 33", ": " + std::string(100000, '[') + std::string(100000, ']')}};
  for (const auto& [from, to] : edits) {
    write_file(path(), std::string(good).replace(good.find(from), from.size(), to));
    EXPECT_TRUE(is_empty(gpu::load_tuning(kDevice))) << from << " became " << to.substr(0, 20);
  }
}

TEST_F(TuningTable, SurvivesDamageAndIsWrittenAnew) {
  const std::string good = read_file(path());
  std::mt19937 random(1);
  for (std::size_t i = 0; i + 1 < good.size(); ++i) {
    std::string changed = good;
    changed[i] = static_cast<char>(random());
    write_file(path(), changed);
    EXPECT_NO_THROW(gpu::load_tuning(kDevice));
    write_file(path(), good.substr(0, i));
    EXPECT_TRUE(is_empty(gpu::load_tuning(kDevice))) << "cut at " << i;
  }
  gpu::save_tuning(kDevice, {.attention = {{kHeads, 8}}});
  EXPECT_THAT(gpu::load_tuning(kDevice).attention, ElementsAre(Pair(kHeads, 8)));
}

TEST_F(TuningTable, SaysWhenItCannotBeWrittenAndLeavesNothing) {
  fs::remove(path());
  fs::create_directory(path());
  EXPECT_TRUE(is_empty(gpu::load_tuning(kDevice)));
  EXPECT_THAT([] { gpu::save_tuning(kDevice, {}); }, testing::ThrowsMessage<Error>(HasSubstr("XDG_CACHE_HOME")));
  EXPECT_THAT(std::vector(fs::directory_iterator(path().parent_path()), {}), ElementsAre(path()));
}

TuneReport::Choice choose_among(const std::vector<std::vector<double>>& times) {
  return gpu::choose(0, std::array{1, 2}, 2, [&](int value, int i) { return times[value][i]; });
}

TEST(TuningChoice, KeepsTheBuiltInWithinNoise) {
  const TuneReport::Choice choice = choose_among({{101, 202}, {100, 200}, {90, 400}});
  EXPECT_EQ(choice.tuned, 0);
  EXPECT_DOUBLE_EQ(choice.built_in_loss, (101.0 / 90) - 1);
  EXPECT_EQ(choice.tuned_loss, choice.built_in_loss);
}

TEST(TuningChoice, NeverWorsensTheWorstCase) { EXPECT_EQ(choose_among({{110, 110}, {100, 113}, {200, 100}}).tuned, 0); }

TEST(TuningChoice, WeighsShortAndLongCasesAlike) {
  const TuneReport::Choice choice = choose_among({{15, 1000}, {10, 1020}, {12, 1000}});
  EXPECT_EQ(choice.tuned, 1);
  EXPECT_NEAR(choice.built_in_loss, 0.5, 1e-12);
  EXPECT_NEAR(choice.tuned_loss, 0.02, 1e-12);
}

}  // namespace
}  // namespace halfweight::test
