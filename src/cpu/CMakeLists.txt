target_sources(anyattn_objects PRIVATE backend.cpp)
