find_package(Threads REQUIRED)
halfweight_layer(engine
  SOURCES engine.cpp engine_loop.cpp loading.cpp page_cache.cpp prompt_lookup.cpp scheduler.cpp sequence.cpp sizing.cpp
          validation.cpp
  USES backend
  PRIVATE Threads::Threads)
