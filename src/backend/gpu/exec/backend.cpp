#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "backend/gpu/exec/executor.h"
#include "backend/gpu/exec/step_graphs.h"
#include "backend/gpu/exec/table_buffer.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/kernels/sampling/device_sampler.h"
#include "backend/gpu/runtime/graph.h"
#include "backend/gpu/tuning/table.h"
#include "backend/late_drawing.h"
#include "base/clock.h"
#include "base/text.h"
#include "sampling/sampler.h"

namespace halfweight::gpu {
namespace {

// Memory left free for what is allocated at first use: graphs, and the kernels that CUDA loads lazily.
constexpr std::int64_t kReservedBytes = std::int64_t{384} << 20U;

/// A step's graph that notes when each phase begins, and the timeline that it writes to.
struct ProfiledGraph {
  ProfiledGraph(std::size_t matrices, Stream stream, const std::function<void(Timeline*)>& enqueue)
      : timeline(matrices), graph(stream, [&] { enqueue(&timeline); }) {}

  Timeline timeline;
  Graph graph;
};

bool listed_on_host(const SampleRequest& sample) { return sample.top > kMaxDeviceTop; }

/// The buffers and graphs of a step in flight. There are two, so that the host prepares a step while the GPU runs one.
struct Flight {
  Flight(const StepLayout& layout, const BackendOptions& options, const Plan& plan)
      : tables(layout),
        host_masks(static_cast<std::size_t>(options.max_slots) * mask_words(options.token_count)),
        device_masks(host_masks.size()),
        host_late_samples(layout.largest().samples),
        device_late_samples(host_late_samples.size()),
        results(layout.largest().samples),
        own_timeline(plan.matrices.size()) {}

  /// Whether the host needs the sample's row of logits.
  [[nodiscard]] bool downloads(const SampleRequest& sample) const { return keeps_logits || listed_on_host(sample); }

  TableBuffer tables;
  PinnedBuffer<std::uint32_t> host_masks;
  DeviceBuffer<std::uint32_t> device_masks;
  /// How many words of those the step's own masks take. The late masks follow them.
  std::size_t mask_words_used = 0;
  PinnedBuffer<SampleRequest> host_late_samples;
  DeviceBuffer<SampleRequest> device_late_samples;
  /// The sampler writes its results straight into host memory.
  PinnedBuffer<DeviceResult> results;
  /// A row of logits for each sample for which `downloads` holds.
  PinnedBuffer<float> logits;
  bool keeps_logits = false;
  std::vector<SampleRequest> samples;
  StepGraphs graphs;
  std::map<StepShape, ProfiledGraph> profiled_graphs;
  /// For profiled steps with prompts, which are launched kernel by kernel.
  Timeline own_timeline;
  /// Null unless this step is profiled.
  const Timeline* timeline = nullptr;
  Event uploaded = make_event();
  Event done = make_event();
};

/// Whether steps can take the persistent kernel. Adds a notice if they should, and it cannot start.
bool can_use_persistent_kernel(const Plan& plan, const Techniques& techniques, Stream stream,
                               std::vector<std::string>& notices) {
  if (!mixture_shapes(plan).empty()) return false;  // It would have to end and start again in every layer.
  if (!techniques.persistent || !kernel_for(plan).exists(stream.device())) return false;
  const auto attends = [&](const Block& block) {
    return persistent::attends(block.attention.cache, techniques.unified_softmax, block.attention.norms_span_heads);
  };
  if (!std::ranges::all_of(plan.blocks, attends)) return false;
  const std::string obstacle = kernel_for(plan).obstacle(stream);
  if (obstacle.empty()) return true;
  notices.push_back(text("the persistent kernel cannot start (", obstacle, "), so batches of up to ",
                         kMaxPersistentRows,
                         " decode about 10% slower; it needs all of the GPU's multiprocessors, which MPS can limit"));
  return false;
}

StepLayout::SplitTargets split_targets(const DeviceInfo& device, const Plan& plan, const Tuning& tuning,
                                       bool persistent) {
  const HeadShape heads = head_shape(plan);
  return {.items = tuning.attention_splits(device, heads),
          .persistent_items = persistent ? Tuning{}.attention_splits(device, heads) : 0};
}

class GpuBackend final : public ProfilingBackend, public LateDrawing {
 public:
  GpuBackend(Context& context, const Plan& plan, const TensorSource& tensors, const BackendOptions& options,
             const Tuning& tuning, const Progress& progress)
      : stream_(context),
        upload_stream_(context),
        model_(plan, tensors, options, progress, stream()),
        layout_(context.device(), options, attention_layers(plan, options),
                split_targets(context.device(), plan, tuning,
                              can_use_persistent_kernel(plan, tuning.techniques, stream(), notices_))),
        executor_(model_, layout_.largest(), tuning, stream()),
        sampler_(plan.vocab_size, options.token_count, options.max_slots, layout_.largest().samples),
        flights_{Flight(layout_, options, plan), Flight(layout_, options, plan)} {
    if (executor_.misses_blas()) {
      notices_.push_back(text(Blas::name(),
                              " cannot be loaded, so long prompts and large batches are slower; install it, "
                              "and add its folder to LD_LIBRARY_PATH"));
    }
  }
  ~GpuBackend() override { cudaStreamSynchronize(stream()); }

  [[nodiscard]] std::string device_name() const override { return context().device().name; }
  [[nodiscard]] std::vector<std::string> notices() const override { return notices_; }
  [[nodiscard]] Footprint footprint() const override { return model_.footprint(); }
  [[nodiscard]] std::int64_t free_bytes() const override {
    return std::max<std::int64_t>(0, context().free_bytes() - kReservedBytes);
  }
  void allocate_cache(int pages) override {
    const DeviceScope scope(context());
    model_.allocate_cache(pages);
  }
  [[nodiscard]] int pipeline_depth() const override { return static_cast<int>(flights_.size()); }

  void submit(const Step& step) override {
    const DeviceScope scope(context());
    Flight& flight = flights_[submitted_ % flights_.size()];
    Pass pass = upload_tables(step, flight);
    pass.last_drawn = sampler_.last_drawn();
    for (const History& history : step.histories) sampler_.set_history(history, stream());
    const auto start = Clock::now();
    launch_step(pass, pass.shape.prefill_blocks == 0 || step.verifies, flight);
    launch_seconds_ = seconds_since(start);
    flight.samples = step.samples;
    flight.keeps_logits = step.keeps_logits;
    download_logits(flight);
    check(cudaEventRecord(flight.done.get(), stream()), "starting a step");
    ++submitted_;
    if (persistent_shapes_.contains(pass.shape)) ++persistent_steps_;
    decoded_rows_ += step.verifies ? std::ssize(step.tokens) : std::ranges::count(step.segments, 1, &Segment::count);
  }

  void draw_late(std::span<const SampleRequest> samples, std::span<const std::uint32_t> masks) override {
    const DeviceScope scope(context());
    Flight& flight = flights_[(submitted_ - 1) % flights_.size()];
    std::ranges::copy(samples, flight.host_late_samples.data());
    copy(flight.device_late_samples.data(), flight.host_late_samples.data(), samples.size(), upload_stream_.get());
    upload_masks(masks, flight.mask_words_used, flight);
    sampler_.launch(executor_.logits(), pitch_of(vocab_size()), flight.device_late_samples.data(),
                    static_cast<int>(samples.size()), flight.results.data(), stream(),
                    flight.device_masks.data() + flight.mask_words_used);
    check(cudaEventRecord(flight.done.get(), stream()), "drawing a step's tokens");
  }

  [[nodiscard]] bool is_working() const override {
    const Flight& flight = flights_[(submitted_ - 1) % flights_.size()];
    if (cudaEventQuery(flight.done.get()) != cudaErrorNotReady) return false;  // `collect` reports a failure.
    static_cast<void>(cudaGetLastError());  // Some runtimes keep that status as if it were an error.
    return true;
  }

  std::vector<SampleResult> collect() override {
    const Flight& flight = flights_[collected_++ % flights_.size()];
    const auto start = Clock::now();
    // This cannot hang: every wait inside a kernel has a deadline (kernels/sync/deadline.cuh).
    check(cudaEventSynchronize(flight.done.get()), "running a step");
    waited_seconds_ = seconds_since(start);
    marks_.clear();
    if (flight.timeline != nullptr) {
      const DeviceScope scope(context());
      marks_ = flight.timeline->read(upload_stream_.get());  // The next step keeps the other stream busy.
    }
    std::vector<SampleResult> results;
    results.reserve(flight.samples.size());
    const float* logits = flight.logits.data();
    for (const SampleRequest& sample : flight.samples) {
      SampleResult& result = results.emplace_back(to_result(flight.results.data()[results.size()], sample));
      if (listed_on_host(sample) && result.finite) {
        result.logprobs.top = sampling::top_logprobs({logits, logits + vocab_size()}, sample.top);
      }
      if (flight.downloads(sample)) logits += vocab_size();
    }
    kept_logits_ = {flight.logits.data(), flight.keeps_logits ? flight.samples.size() * vocab_size() : 0};
    return results;
  }

  [[nodiscard]] std::span<const float> logits() const override { return kept_logits_; }

  [[nodiscard]] EngineStats stats() const override {
    const DeviceScope scope(context());
    return {.attention_heads = decoded_rows_ * plan().heads * std::ssize(plan().blocks),
            .softmax_fallbacks = static_cast<std::int64_t>(download(executor_.fallbacks(), 1, stream()).front()),
            .persistent_steps = persistent_steps_};
  }

  void set_profiling(bool on) override { profiling_ = on; }
  [[nodiscard]] std::vector<PhaseMark> marks() const override { return marks_; }
  void repeat_pages(int pages) override {
    const DeviceScope scope(context());
    model_.repeat_pages(pages, stream());
  }

 private:
  [[nodiscard]] Stream stream() const { return stream_.get(); }
  [[nodiscard]] Context& context() const { return *stream().context; }
  [[nodiscard]] const Plan& plan() const { return model_.plan(); }
  [[nodiscard]] int vocab_size() const { return plan().vocab_size; }

  /// How long the host may take to launch a step before the GPU runs out of work, if this step goes as the last did.
  [[nodiscard]] double spare_seconds() const {
    return submitted_ > collected_ && is_working() ? launch_seconds_ + waited_seconds_ : 0;
  }

  void launch_step(Pass pass, bool is_padded, Flight& flight) {
    const auto enqueue = [&](Timeline* timeline) {
      const auto mark = [&](Phase phase) {
        if (timeline != nullptr) launch_stamp(timeline->begin(phase, plan().head->matrix), stream());
      };
      pass.timeline = timeline;
      if (executor_.enqueue(pass)) persistent_shapes_.insert(pass.shape);
      mark(Phase::kSampling);
      sampler_.launch(executor_.logits(), pitch_of(vocab_size()), pass.tables.samples, pass.shape.samples,
                      flight.results.data(), stream(), flight.device_masks.data());
      mark(Phase::kEnd);
    };
    flight.timeline = nullptr;
    if (!profiling_ && is_padded) {
      flight.graphs.replay(pass.shape, stream(), [&] { enqueue(nullptr); });
    } else if (!profiling_) {
      flight.graphs.launch(pass.shape, spare_seconds(), stream(), [&] { enqueue(nullptr); });
    } else if (is_padded) {
      const std::size_t matrices = plan().matrices.size();
      const auto& profiled = flight.profiled_graphs.try_emplace(pass.shape, matrices, stream(), enqueue).first->second;
      profiled.graph.launch(stream());
      flight.timeline = &profiled.timeline;
    } else {
      flight.own_timeline.clear();
      enqueue(&flight.own_timeline);
      flight.timeline = &flight.own_timeline;
    }
  }

  /// The copies have a stream of their own, so that they overlap the step before.
  Pass upload_tables(const Step& step, Flight& flight) {
    const Pass pass = flight.tables.upload(layout_, step, upload_stream_.get());
    flight.mask_words_used = step.masks.size();
    upload_masks(step.masks, 0, flight);
    return pass;
  }

  /// Also makes the step's stream wait for all uploads so far.
  void upload_masks(std::span<const std::uint32_t> masks, std::size_t first_word, Flight& flight) {
    std::uint32_t* const staged = flight.host_masks.data() + first_word;
    std::ranges::copy(masks, staged);
    copy(flight.device_masks.data() + first_word, staged, masks.size(), upload_stream_.get());
    check(cudaEventRecord(flight.uploaded.get(), upload_stream_.get()), "starting a step");
    check(cudaStreamWaitEvent(stream(), flight.uploaded.get()), "starting a step");
  }

  void download_logits(Flight& flight) {
    const auto downloads = [&](const SampleRequest& sample) { return flight.downloads(sample); };
    const std::size_t needed = std::ranges::count_if(flight.samples, downloads) * vocab_size();
    if (flight.logits.size() < needed) flight.logits = PinnedBuffer<float>(needed);
    float* to = flight.logits.data();
    for (std::size_t i = 0; i < flight.samples.size(); ++i) {
      if (!downloads(flight.samples[i])) continue;
      copy(to, executor_.logits() + (i * pitch_of(vocab_size())), vocab_size(), stream());
      to += vocab_size();
    }
  }

  OwnedStream stream_;
  OwnedStream upload_stream_;
  std::vector<std::string> notices_;
  DeviceModel model_;
  StepLayout layout_;
  Executor executor_;
  Sampler sampler_;
  std::array<Flight, 2> flights_;
  std::size_t submitted_ = 0;
  std::size_t collected_ = 0;
  /// How long the host last took to launch a step, and how long it last waited for one.
  double launch_seconds_ = 0;
  double waited_seconds_ = 0;
  std::int64_t decoded_rows_ = 0;
  /// The shapes whose launches, and so whose graphs, include the persistent kernel.
  std::set<StepShape> persistent_shapes_;
  std::int64_t persistent_steps_ = 0;
  std::span<const float> kept_logits_;
  bool profiling_ = false;
  std::vector<PhaseMark> marks_;
};

}  // namespace

void check_limits(const Plan& plan) {
  if (head_shape(plan).group() > kMaxGroup) {
    throw Error(text(head_shape(plan).group(), " query heads share a KV head, but the GPU takes at most ", kMaxGroup,
                     "; use --device cpu"));
  }
  if (plan.hidden_size > kMaxHiddenSize || plan.head_dim > kMaxHeadDim) {
    throw Error(text("the hidden size is ", plan.hidden_size, " and the head size ", plan.head_dim,
                     ", but the GPU takes at most ", kMaxHiddenSize, " and ", kMaxHeadDim, "; use --device cpu"));
  }
}

std::unique_ptr<ProfilingBackend> make_backend(const Plan& plan, const TensorSource& tensors,
                                               const BackendOptions& options, const Progress& progress,
                                               const Techniques& techniques) {
  check_limits(plan);
  Context& context = Context::of(kDefaultGpu);
  if (options.activations == Activations::kFp8 && !has_fp8_gemm(context.device())) {
    throw InvalidArgument(text("--activations fp8 needs Hopper's kernels, which ", context.device().name,
                               " does not run; use --activations exact"));
  }
  const DeviceScope scope(context);
  Tuning tuning = load_tuning(context.device());
  tuning.techniques = techniques;
  return std::make_unique<GpuBackend>(context, plan, tensors, options, tuning, progress);
}

}  // namespace halfweight::gpu
