// From a plan to its launches, and from those to persistent kernels, for a made-up H100. None of this needs a GPU.
#include <gmock/gmock.h>

#include "backend/gpu/exec/executor.h"
#include "support/codecs.h"
#include "support/tiny_model.h"

namespace halfweight::test {
namespace {

const gpu::DeviceInfo kH100{.multiprocessors = 132, .shared_bytes = 227 * 1024};

class Lowering : public testing::Test {
 protected:
  /// Lowers and fuses a step. The result has a letter for each launch: Gemm, gatheR, Norm, Attention or
  /// Sum. A persistent kernel shows as its tasks in brackets, each with the letter of its prologue.
  std::string spell(const TinySpec& spec, bool fuses, const std::string& two_four_matrix = "", int tokens = 2) {
    const Plan plan = tiny_plan(spec);
    weights_ = {.norms = std::vector<gpu::LoadedNorm>(plan.norms.size())};
    weights_.rope_frequencies.resize(plan.ropes.size());
    for (const PlannedMatrix& matrix : plan.matrices) {
      const format::Codec codec = named(matrix.name == two_four_matrix ? "two-four" : "bitmap12");
      weights_.matrices.push_back({.packed = {matrix.rows(), matrix.columns, plan.dtype, codec, {}, 8192}});
    }
    const gpu::StepShape shape{.rows = tokens, .samples = 2, .decode_items = 2};
    const gpu::GemmPlanner planner(kH100, gpu::gemm_uses(plan, weights_, shape));
    const CacheGroups groups = cache_groups(plan, false);
    std::vector<gpu::Launch> launches;
    gpu::lower(plan, weights_, planner, {.intermediate = &intermediate_, .cache_places = groups.places},
               {.shape = shape}, [&](const gpu::Launch& launch) { launches.push_back(launch); });
    fused_ = fuses ? gpu::fuse(launches, gpu::kernel_for(plan), kH100, arena_.data())
                   : std::vector<gpu::FusedLaunch>(launches.begin(), launches.end());
    std::string letters;
    for (const gpu::FusedLaunch& each : fused_) {
      if (const auto* launch = std::get_if<gpu::Launch>(&each)) {
        letters += "GRNAS"[launch->work.index()];
        continue;
      }
      letters += '[';
      for (const auto& task : tasks_of(each)) letters += std::array{"G", "NG", "AG"}[static_cast<int>(task.prologue)];
      letters += ']';
    }
    return letters;
  }

  static std::span<const gpu::persistent::Task> tasks_of(const gpu::FusedLaunch& launch) {
    const gpu::persistent::Arguments& args = *std::get<gpu::PersistentLaunch>(launch).args;
    return std::span(args.tasks).first(args.count);
  }
  [[nodiscard]] const gpu::FusedLaunch& fused(int index) const { return fused_.at(index); }

 private:
  Half intermediate_ = 0;
  std::vector<std::byte> arena_ = std::vector<std::byte>(gpu::kArenaBytes);
  gpu::Weights weights_;
  std::vector<gpu::FusedLaunch> fused_;
};

class Fusing : public Lowering {
  void SetUp() override {
    if (!gpu::kernel_for(tiny_plan({})).exists(kH100)) GTEST_SKIP() << "this build has no persistent kernel";
  }
};

TEST_F(Lowering, ListsTheKernelsOfAStepInOrder) {
  EXPECT_EQ(spell({.layers = 2}, false), "NGAGNGGNGAGNGGNGS");
  EXPECT_EQ(spell({.family = "opt", .layers = 1, .extra_config = kLikeOpt350m}, false), "RGNGAGNGGNGRGS");
}

TEST_F(Lowering, TellsEachExpandedGemmOfTheNext) {
  if (!gpu::Blas::available()) GTEST_SKIP() << gpu::Blas::name() << " is not installed";
  // A 2:4 matrix is never expanded, and neither is the head for two samples.
  const std::string letters = spell({.layers = 2}, false, "layers.1.qkv", 1 << 16);
  std::vector<const gpu::PackedMatrix*> expanded;
  std::vector<const gpu::PackedMatrix*> announced;
  for (int i = 0; i < std::ssize(letters); ++i) {
    const auto* const gemm = std::get_if<gpu::Gemm>(&std::get<gpu::Launch>(fused(i)).work);
    if (gemm != nullptr && gemm->schedule.splits == 0) expanded.push_back(gemm->matrix);
    if (gemm != nullptr && gemm->next != nullptr) announced.push_back(gemm->next);
  }
  ASSERT_EQ(expanded.size(), 7);
  EXPECT_THAT(announced, testing::ElementsAreArray(std::span(expanded).subspan(1)));
}

TEST_F(Fusing, JoinsTheBlocksAndGoesOnPastAMatrixThatItCannotDecode) {
  EXPECT_EQ(spell({.layers = 2}, true), "N[GAGNGGNGAGNGG]NGS");
  EXPECT_EQ(spell({.layers = 2}, true, "layers.1.qkv"), "N[GAGNGG]NGA[GNGG]NGS");
}

TEST_F(Fusing, LeavesOutAttentionWhoseNormsSpanHeads) {
  EXPECT_EQ(spell({.family = "olmo2", .layers = 1}, true), "NGA[GNGG]NGS");
}

TEST_F(Fusing, PointsEachReaderToItsWriterAndAlternatesTheTagsOfReusedSums) {
  spell({.layers = (gpu::persistent::kMaxTasks / 4) + 1}, true);
  const auto tasks = tasks_of(fused(1));
  ASSERT_EQ(tasks.size(), gpu::persistent::kMaxTasks);
  for (std::size_t i = 4; i < tasks.size(); i += 4) {
    const gpu::flat::Work& qkv = tasks[i].gemm;
    EXPECT_THAT(tasks[i + 1].attention.qkv,
                testing::FieldsAre(qkv.partials, nullptr, qkv.schedule, qkv.pitch, qkv.tag));
    EXPECT_EQ(qkv.partials, tasks[0].gemm.partials);
    EXPECT_EQ(qkv.tag, i / 4 % 2);
    EXPECT_EQ(tasks[i].x, tasks[i].norm.out);
    EXPECT_EQ(tasks[i + 3].x, tasks[i + 2].gemm.epilogue.out);
  }
  EXPECT_EQ(std::get<gpu::NormLaunch>(std::get<gpu::Launch>(fused(2)).work).args.addend.data,
            tasks.back().gemm.partials);
  EXPECT_EQ(tasks_of(fused(3)).size(), 4);
}

}  // namespace

}  // namespace halfweight::test
