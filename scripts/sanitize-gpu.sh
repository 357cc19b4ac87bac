#!/usr/bin/env bash
# sanitize-gpu.sh BUILD [TOOL...] runs GPU tests of the CMake tree BUILD under NVIDIA's compute-sanitizer.
# The tools are memcheck, racecheck and synccheck; all three run by default. Any report fails the script.
# With --check in place of BUILD, it only checks that this machine has a GPU and the sanitizer.
#
# A kernel that waits for more than about 20 seconds stops itself, and racecheck can slow a kernel a thousand times. So
# racecheck gets only tests with small kernels, and no tool gets the soak tests or those with injected delays.
set -euo pipefail
build=${1:?usage: sanitize-gpu.sh BUILD [memcheck] [racecheck] [synccheck]}
tools=("${@:2}")
((${#tools[@]} > 0)) || tools=(memcheck racecheck synccheck)

# GoogleTest filters. Together the small tests launch each kind of kernel: GEMM, attention, sampling and persistent.
small_tests=(
  '*.MultipliesEveryMaskAndShape/*'
  '*.IsUnmovedByShiftedScores'
  '*.MasksAndBiasesLikeTheHost/1'
  '*.RecomputesASoftmaxThatOverflows'
)
larger_tests=(
  '*.PacksLikeTheHostAndExpandsBitForBit/*'
  '*.MultipliesEveryBatchSize/*'
  '*ThroughMailboxes/*'
  '*.TakesEveryHeadSizeAndGroupOnRaggedBatches'
  '*.KeepsHistoriesLikeTheHost/1'
  '*.FillsEverySmWithExactAndInt8Values'
)

fail() { echo "sanitize-gpu: $*" >&2; exit 1; }

for tool in "${tools[@]}"; do
  [[ $tool =~ ^(mem|race|sync)check$ ]] || fail "'$tool' is not a tool: give memcheck, racecheck or synccheck"
done
nvidia-smi --list-gpus &>/dev/null || fail "nvidia-smi finds no NVIDIA GPU, and the sanitizer needs one to run kernels on"
sanitizer=$(command -v "${COMPUTE_SANITIZER:-compute-sanitizer}") ||
  fail "${COMPUTE_SANITIZER:-compute-sanitizer} was not found: it comes with the CUDA toolkit, and with the Python" \
    "package nvidia-cuda-sanitizer-api; put it on the PATH, or set COMPUTE_SANITIZER to its path"
[[ $build != --check ]] || exit 0

tests=$build/bin/gpu_test
[[ -x $tests ]] || fail "there is no $tests: build the C++ tests with a CUDA toolkit"
for filter in "${small_tests[@]}" "${larger_tests[@]}"; do
  [[ $("$tests" --gtest_list_tests --gtest_filter="$filter") == *$'\n  '* ]] || fail "no test matches $filter: update $0"
done
# Without a GPU the tests would be skipped, and skipped tests pass.
trial=$("$tests" --gtest_filter="${small_tests[2]}") || fail "a test fails even without the sanitizer:"$'\n'"$trial"
[[ $trial != *SKIPPED* ]] || fail "no GPU can be used: $(sed -n '/: Skipped$/{n;p;q}' <<<"$trial")"

# With a memory pool, an access past the end of one buffer could land unnoticed in the pool's next.
export HALFWEIGHT_GPU_MEMORY_POOL=0
failed=()
for tool in "${tools[@]}"; do
  filters=("${small_tests[@]}")
  [[ $tool == racecheck ]] || filters+=("${larger_tests[@]}")
  # The library checks CUDA's status codes itself, and some of its calls are allowed to fail.
  "$sanitizer" --tool "$tool" --error-exitcode 1 --report-api-errors no \
    "$tests" --gtest_filter="$(IFS=:; echo "${filters[*]}")" || failed+=("$tool")
done
((${#failed[@]} == 0)) || fail "failed under ${failed[*]}"
echo "No reports from ${tools[*]}."
