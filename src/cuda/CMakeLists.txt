target_sources(anyattn_objects PRIVATE hopper/backend.cpp)
