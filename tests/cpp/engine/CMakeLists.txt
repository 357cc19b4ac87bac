halfweight_test(engine
  SOURCES device_notice_test.cpp engine_loop_test.cpp engine_test.cpp fairness_test.cpp forecast_test.cpp
          mask_wait_test.cpp outbox_test.cpp
          scheduler_test.cpp sizing_test.cpp stall_detector_test.cpp validation_test.cpp windows_test.cpp
  USES engine)

# The loop's threads and the thread pool again, under ThreadSanitizer. The program has its own copy of what they run on,
# since the sanitizer must see all of it.
set(loop_sources engine/checked_request.cpp engine/engine_loop.cpp engine/fair_queue.cpp engine/outbox.cpp
                 engine/output_lengths.cpp
                 engine/page_cache.cpp engine/page_tables.cpp engine/prompt_lookup.cpp engine/scheduler.cpp
                 engine/sequence.cpp engine/validation.cpp sampling/sampler.cpp base/control_groups.cpp
                 base/parallel.cpp base/thread_pool.cpp)
list(TRANSFORM loop_sources PREPEND ${PROJECT_SOURCE_DIR}/src/)
add_library(loop_under_test OBJECT ${loop_sources})
set_target_properties(loop_under_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(loop_under_test PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_options(loop_under_test PUBLIC -O0 -g1)
find_package(Threads REQUIRED)
halfweight_test(engine_loop SOURCES engine_loop_test.cpp ../cpu/thread_pool_test.cpp
                PRIVATE loop_under_test Threads::Threads ${CMAKE_DL_LIBS} PREFIX Races.)

include(CheckCXXSourceRuns)
set(CMAKE_REQUIRED_FLAGS -fsanitize=thread)
check_cxx_source_runs("int main() {}" HALFWEIGHT_HAS_THREAD_SANITIZER)
if(HALFWEIGHT_HAS_THREAD_SANITIZER)
  target_compile_options(loop_under_test PUBLIC -fsanitize=thread)
  target_link_options(loop_under_test PUBLIC -fsanitize=thread)
else()
  message(WARNING "ThreadSanitizer does not run on this machine, so engine_loop_test cannot find data races")
endif()
