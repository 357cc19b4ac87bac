// The hand-overs between blocks, on shapes that give every SM of an H100 a part of every GEMM. `gpu_test` runs these
// tests on the library's kernels, and `gpu_delay_test` on copies that make random warps and blocks late.
#include "gpu/player.h"
#include "halfweight/synthetic.h"

namespace halfweight::test {
namespace {

#ifdef HALFWEIGHT_INJECT_DELAYS
constexpr int kRepeats = 3;
#else
constexpr int kRepeats = 30;
#endif

// In both shapes the output and down GEMMs have sums of about 15 terms, and the gate's last band has warps without
// rows. The first gate is tall enough to use mailboxes in a kernel of its own too, from 9 tokens on.
constexpr const char* kTallGate = "llama-3.1-8b:layers=6,hidden=2304,heads=18,kv_heads=6,ffn=12808,vocab=64";
// Here a band of the gate has a dozen senders, and blocks agree on each LayerNorm's mean and scale.
constexpr const char* kShortGate = "opt-6.7b:layers=6,hidden=2304,heads=18,ffn=2568,vocab=64";
// The prompts take every size of chunk in the grouped GEMMs, and the batches take the fused kernel. There a row of
// tiles is shared by several blocks.
constexpr const char* kMixture = "qwen3-30b-a3b:layers=4,hidden=1152,heads=8,experts=32,chosen=8,ffn=640,vocab=64";

void soak(const char* shape, Techniques techniques) {
  SCOPED_TRACE(shape);
  const Model model = open_model(SyntheticModel{shape}, DType::kBFloat16);
  Script script = changing_batches(100);
  script.contexts = {250, 140, 70, 20};  // The first two have their attention split.
  Player player(model.plan, *model.tensors, techniques);
  const Answers first = player.play(script);
  for (const std::vector<double>& row : joined(first)) ASSERT_EQ(row.size(), 1);
  ASSERT_NE(first[0].front(), first[0].back());
  for (int repeat = 0; repeat < kRepeats; ++repeat) ASSERT_TRUE(player.play(script) == first) << "repeat " << repeat;
}

using GpuSoak = GpuTest;

TEST_F(GpuSoak, ThePersistentKernelRepeatsItself) {
  for (const char* shape : {kTallGate, kShortGate}) soak(shape, {});
}

TEST_F(GpuSoak, SeparateKernelsRepeatThemselves) {
  for (const char* shape : {kTallGate, kShortGate}) soak(shape, kSeparate);
}

TEST_F(GpuSoak, MixturesRepeatThemselves) { soak(kMixture, kSeparate); }

}  // namespace
}  // namespace halfweight::test
