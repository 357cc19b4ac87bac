find_package(Threads REQUIRED)
halfweight_layer(engine
  SOURCES checked_request.cpp engine.cpp engine_loop.cpp fair_queue.cpp loading.cpp outbox.cpp output_lengths.cpp
          page_cache.cpp page_tables.cpp prompt_lookup.cpp scheduler.cpp sequence.cpp sizing.cpp validation.cpp
  USES backend
  PRIVATE Threads::Threads)
