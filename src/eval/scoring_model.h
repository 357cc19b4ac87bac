// Loads a model to score one window at a time.
//
// FP8 activations apply only in steps with many tokens, while a window may be short and is scored in parts. So that a
// score shows their whole cost, each step of such a model is padded with other tokens until they apply.
#pragma once

#include "engine/loading.h"

namespace halfweight::eval {

/// Returns `options` with the context and the batch that scoring needs. A model that is compared with this one must
/// take the same sizes. `plan` is that of the model as `options` open it.
EngineOptions one_window_options(const Plan& plan, EngineOptions options, int context);

/// All layers of the model use one page table.
LoadedModel load_for_scoring(const ModelSource& source, const EngineOptions& options, const Progress& progress);

}  // namespace halfweight::eval
